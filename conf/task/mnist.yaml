# @package _global_
defaults:
  - override /model: lenet

task:
  name: mnist
  path: null # null: the Hugging Face hub
  validation: 0.1
  augment: none # or crop, crop_flip
  center: false # pixels in [-1, 1], not [0, 1]

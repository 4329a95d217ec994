# @package _global_
defaults:
  - override /model: cnn

task:
  name: cifar10
  path: null # null: the Hugging Face hub
  validation: 0.1
  augment: none # or crop, crop_flip
  center: true # pixels in [-1, 1], not [0, 1]

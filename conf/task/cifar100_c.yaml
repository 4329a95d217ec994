# @package _global_
defaults:
  - override /model: cnn
  - override /partition: natural

task:
  name: cifar100_c
  path: null # null: the Hugging Face hub
  validation: 0.1
  augment: none # or crop, crop_flip
  center: true # pixels in [-1, 1], not [0, 1]
  severity: 3 # 1 to 5
  held_out: 2 # of the 10 kinds, those that no client trains on

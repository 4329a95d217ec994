# @package _global_
defaults:
  - override /model: cnn

task:
  name: svhn
  path: null
  validation: 0.1
  augment: none
  center: true

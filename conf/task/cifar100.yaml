# @package _global_
defaults:
  - override /model: cnn

task:
  name: cifar100
  path: null
  validation: 0.1
  augment: none
  center: true

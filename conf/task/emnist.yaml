# @package _global_
defaults:
  - override /model: lenet

task:
  name: emnist
  path: null
  validation: 0.1
  augment: none
  center: false

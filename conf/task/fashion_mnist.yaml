# @package _global_
defaults:
  - override /model: lenet

task:
  name: fashion_mnist
  path: null
  validation: 0.1
  augment: none
  center: false

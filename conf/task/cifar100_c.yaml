# @package _global_
defaults:
  - override /model: cnn
  - override /partition: natural

task:
  name: cifar100_c
  path: null
  validation: 0.1
  augment: none
  center: true
  severity: 3
  held_out: 2

# @package _global_
defaults:
  - override /model: mlp

task:
  name: custom
  _target_: null
  path: null
  validation: 0.1
  target: class

# @package _global_
defaults:
  - override /model: mlp

task:
  name: custom
  _target_: null # a function that returns {"train": (inputs, labels)}
  path: null
  validation: 0.1
  target: class # or number

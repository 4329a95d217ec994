# @package _global_
defaults:
  - override /model: linear

task:
  name: digits
  path: null # null: the copy bundled with scikit-learn
  validation: 0.1

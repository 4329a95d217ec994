# @package _global_
defaults:
  - override /model: linear

task:
  name: digits
  path: null
  validation: 0.1

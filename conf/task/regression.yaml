# @package _global_
defaults:
  - override /model: linear
  - override /partition: natural

task:
  name: regression
  path: null
  validation: 0.0
  sites: 10
  heterogeneity: 1.0

# Five exact gradient steps a round.
local:
  epochs: 5
  batch_size: 60
  lr: 0.004

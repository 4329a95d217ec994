# @package _global_
defaults:
  - override /model: linear
  - override /partition: iid

task:
  name: series
  path: null
  subset: null
  validation: 0.1
  label: null
  time: null
  group: null
  features: []
  window: 96
  horizon: 24
  standardize: true
  decimal: auto
  columns: null
  encoding: null
  missing: null
  harmonize: null
  accept: []

local:
  lr: 0.01
  clip: 10.0

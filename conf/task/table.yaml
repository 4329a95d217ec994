# @package _global_
defaults:
  - override /model: mlp

task:
  name: table
  path: null
  subset: null
  validation: 0.1
  label: label
  target: class
  duration: null
  risk_by: null
  positive: null
  id: null
  time: null
  group: null
  accept: []
  standardize: true
  schema: null
  use: null
  ignore: []
  categories: []
  indicators: false
  skip_unreadable: false
  decimal: auto
  columns: null
  encoding: null
  missing: null
  harmonize: null

# @package _global_
defaults:
  - override /model: cnn

task:
  name: image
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
  image: image
  size: 32
  channels: 3
  augment: none
  center: true

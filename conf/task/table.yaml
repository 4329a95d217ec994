# @package _global_
defaults:
  - override /model: mlp

task:
  name: table
  path: null # a file, a folder or a hub id
  subset: null # of a hub data set
  validation: 0.1
  label: label
  target: class # or number
  group: null # a column whose rows stay on one side of a split
  standardize: true # features, and a number as the target
  ignore: [] # columns to drop
  categories: [] # columns of numbers that are really names
  decimal: auto # or point, comma

# @package _global_
defaults:
  - override /model: cnn

task:
  name: image
  path: null # a file, a folder or a hub id
  subset: null # of a hub data set
  validation: 0.1
  label: label
  target: class # or number
  group: null # a column whose rows stay on one side of a split
  standardize: true # a number as the target
  image: image # the column, in Parquet or on the hub
  size: 32
  channels: 3
  augment: none # or crop, crop_flip
  center: true # pixels in [-1, 1], not [0, 1]

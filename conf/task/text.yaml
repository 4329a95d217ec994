# @package _global_
defaults:
  - override /model: bag

task:
  name: text
  path: null # a file, a folder or a hub id
  subset: null # of a hub data set
  validation: 0.1
  label: label
  target: class # or number
  group: null # a column whose rows stay on one side of a split
  standardize: true # a number as the target
  text: text # a column, or a list to join
  decimal: auto # or point, comma
  tokenizer: ${oc.select:model.pretrained,google-bert/bert-base-uncased} # a hub id or a folder
  max_tokens: 128

# @package _global_
defaults:
  - override /model: bag

task:
  name: text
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
  text: text
  decimal: auto
  columns: null
  encoding: null
  missing: null
  harmonize: null
  tokenizer: ${oc.select:model.pretrained,google-bert/bert-base-uncased}
  max_tokens: 128

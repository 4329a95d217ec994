# @package _global_
defaults:
  - override /model: transformer
  - override /partition: iid

task:
  name: generate
  path: null
  subset: null
  validation: 0.1
  text: null
  prompt: null
  response: null
  messages: null
  id: null
  time: null
  group: null
  accept: []
  columns: null
  encoding: null
  tokenizer: ${oc.select:model.pretrained,none}
  max_tokens: 512
  max_new_tokens: 256

local:
  batch_size: 4

# @package _global_
defaults:
  - override /model: gru

task:
  name: ag_news
  path: null
  validation: 0.05
  tokenizer: ${oc.select:model.pretrained,google-bert/bert-base-uncased}
  max_tokens: 128

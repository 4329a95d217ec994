# @package _global_
defaults:
  - override /model: gru

task:
  name: ag_news
  path: null # null: the Hugging Face hub
  validation: 0.05
  tokenizer: ${oc.select:model.pretrained,google-bert/bert-base-uncased} # a hub id or a folder
  max_tokens: 128

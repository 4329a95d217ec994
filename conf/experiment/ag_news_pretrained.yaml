# @package _global_
# all-MiniLM-L6-v2 with LoRA on AG News. With one local step a round nothing drifts, and the server's
# Adam does the optimising.
defaults:
  - override /task: ag_news
  - override /model: transformer
  - override /partition: dirichlet
  - override /server_opt: adam

experiment: ag_news_pretrained
task:
  max_tokens: 64
model:
  pretrained: sentence-transformers/all-MiniLM-L6-v2
  train: lora
  dropout: false
partition:
  alpha: 0.1
rounds: 400
local:
  epochs: null
  steps: 1
  batch_size: 64
  batch_share: 0.002
  lr: 1.0
server_opt:
  lr: 3.0e-3
  tau: 1.0e-6
  warmup_rounds: 30
  decay_rounds: ${rounds}
eval_every: ${rounds}
precision: auto
workers: 2

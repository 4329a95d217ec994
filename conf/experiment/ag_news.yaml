# @package _global_
# The GRU on AG News. Many short rounds keep drift small under strong label skew.
defaults:
  - override /task: ag_news
  - override /partition: dirichlet

experiment: ag_news
partition:
  alpha: 0.1
rounds: 120
local:
  epochs: null
  steps: 10
  lr: 0.2
  schedule: cosine
eval_every: 10
workers: 2

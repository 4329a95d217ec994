# @package _global_
# The CRF paper's data and skew; it also uses alpha 0.003. The schedule is ours.
defaults:
  - override /task: mnist
  - override /partition: dirichlet
  - override /aggregator: crf

experiment: crf_mnist
partition:
  alpha: 0.1
clients: 20
rounds: 100
local:
  batch_size: 64
  lr: 0.05

# @package _global_
# FedPrism's set-up.
defaults:
  - override /task: fashion_mnist
  - override /model: lenet
  - override /partition: dirichlet
  - override /strategy: fedprism

experiment: fedprism_fashion_mnist
partition:
  alpha: 0.1
clients: 100
fraction: 0.1
rounds: 100
eval_every: 10
local:
  epochs: 10
  batch_size: 32
  lr: 0.01
  momentum: 0.9

# @package _global_
# Flower's niid_bench baseline on Fashion-MNIST.
defaults:
  - override /task: fashion_mnist
  - override /partition: dirichlet

experiment: niid_bench
task:
  validation: 0.0
partition:
  alpha: 0.5
  balanced: true
clients: 10
rounds: 50
local:
  epochs: 10
  batch_size: 64
  lr: 0.01
  momentum: 0.9
  weight_decay: 1.0e-5

# @package _global_
# niid_bench with two labels for each client.
defaults:
  - override /task: fashion_mnist
  - override /partition: classes

experiment: niid_bench_two_labels
task:
  validation: 0.0
partition:
  per_client: 2
clients: 10
rounds: 50
local:
  epochs: 10
  batch_size: 64
  lr: 0.01
  momentum: 0.9
  weight_decay: 1.0e-5

# @package _global_
# The SSF paper's data and model, with the clients, batch, rate and steps of FedSub's code.
defaults:
  - override /task: cifar100
  - override /model: resnet110
  - override /partition: classes
  - override /strategy: ssf

experiment: ssf_cifar100
task:
  augment: crop_flip
partition:
  per_client: 25
clients: 4
rounds: 4000
eval_every: 100
local:
  epochs: null
  steps: 10
  batch_size: 32

# @package _global_
# FedBABU's protocol, which FedHB follows, with a cosine in place of its two steps down.
defaults:
  - override /task: cifar100
  - override /model: mobilenet
  - override /partition: shards
  - override /strategy: fedhb_niw

experiment: fedhb_cifar100
partition:
  per_client: 100
clients: 100
fraction: 0.1
rounds: 320
eval_every: 40
personal:
  every: 320
  new_clients: 10
  lr: 0.01
local:
  batch_size: 50
  lr: 0.1
  momentum: 0.9
  schedule: cosine
  schedule_floor: 0.01
task:
  augment: crop_flip

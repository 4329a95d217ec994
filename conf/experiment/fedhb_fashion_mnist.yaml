# @package _global_
# fedhb_cifar100 on Fashion-MNIST, with an MLP and five shards for each client.
defaults:
  - fedhb_cifar100
  - override /task: fashion_mnist
  - override /model: mlp

experiment: fedhb_fashion_mnist
task:
  augment: none
partition:
  per_client: 5
local:
  lr: 0.05

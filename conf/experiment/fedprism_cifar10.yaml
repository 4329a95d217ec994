# @package _global_
# FedPrism's set-up on CIFAR-10.
defaults:
  - fedprism_fashion_mnist
  - override /task: cifar10

experiment: fedprism_cifar10

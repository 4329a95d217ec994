# @package _global_
# FedPrism's set-up on CIFAR-100.
defaults:
  - fedprism_fashion_mnist
  - override /task: cifar100

experiment: fedprism_cifar100

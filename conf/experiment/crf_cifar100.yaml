# @package _global_
# crf_mnist on CIFAR-100.
defaults:
  - crf_mnist
  - override /task: cifar100

experiment: crf_cifar100

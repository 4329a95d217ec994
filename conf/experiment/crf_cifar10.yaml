# @package _global_
# crf_mnist on CIFAR-10.
defaults:
  - crf_mnist
  - override /task: cifar10

experiment: crf_cifar10

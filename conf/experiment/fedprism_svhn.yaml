# @package _global_
# FedPrism's set-up on SVHN.
defaults:
  - fedprism_fashion_mnist
  - override /task: svhn

experiment: fedprism_svhn

# @package _global_
# fedhb_cifar100 on corrupted images.
defaults:
  - fedhb_cifar100
  - override /task: cifar100_c

experiment: fedhb_cifar100_c

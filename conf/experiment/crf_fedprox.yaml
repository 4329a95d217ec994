# @package _global_
# CRF-FedProx, under its published name.
defaults:
  - override /strategy: fedprox
  - override /aggregator: crf

experiment: crf_fedprox

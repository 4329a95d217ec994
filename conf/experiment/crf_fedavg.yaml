# @package _global_
# CRF-FedAvg, under its published name.
defaults:
  - override /strategy: fedavg
  - override /aggregator: crf

experiment: crf_fedavg

# @package _global_
# Matrix regression, until SSF has converged. task.heterogeneity sets the skew.
defaults:
  - override /task: regression
  - override /strategy: ssf

experiment: ssf_regression
rounds: 3000
eval_every: 50

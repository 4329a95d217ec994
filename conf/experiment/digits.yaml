# @package _global_
# Strong label skew and half of the clients in each round, as in the tutorial.
defaults:
  - override /task: digits
  - override /partition: dirichlet

experiment: digits
partition:
  alpha: 0.1
fraction: 0.5
rounds: 30
local:
  epochs: 5

# @package _global_
# The reference: one client holds the pooled data, so a round is an epoch of ordinary training.
experiment: centralized
clients: 1

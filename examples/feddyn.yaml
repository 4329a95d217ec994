# @package strategy
_target_: feddyn.FedDyn
alpha: 0.1

# @package strategy
_target_: fedrs.FedRs
alpha: 0.5

# @package strategy
_target_: fedlc.FedLc
tau: 1.0

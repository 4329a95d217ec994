name: feddyn
_target_: strategies.feddyn.FedDyn
alpha: 0.1

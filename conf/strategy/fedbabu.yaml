name: fedbabu
_target_: strategies.fedbabu.FedBabu

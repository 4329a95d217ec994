name: fedamp
_target_: strategies.fedamp.FedAmp
attention: 1.0
sigma: 1.0
strength: 1.0

name: fedamp
_target_: strategies.fedamp.FedAmp
attention: 1.0 # a
sigma: 1.0 # null: the median squared distance to the other clients
strength: 1.0 # lambda; the pull is lambda / a

name: fedprox
_target_: strategies.fedprox.FedProx
mu: 0.01 # strength of the pull towards the global model

name: fedprox
_target_: strategies.fedprox.FedProx
mu: 0.01 # strength of the pull towards the global model
schedule: constant # rising: from mu_start to mu; adaptive: from mu_start, by the training loss
mu_start: 0.0
mu_step: 0.1 # adaptive: the size of a change
ramp_rounds: ${rounds} # rising: the round that reaches mu

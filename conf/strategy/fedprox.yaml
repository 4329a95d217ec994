name: fedprox
_target_: strategies.fedprox.FedProx
mu: 0.01
schedule: constant
mu_start: 0.0
mu_step: 0.1
ramp_rounds: ${rounds}

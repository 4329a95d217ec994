name: fednova
_target_: strategies.fednova.FedNova
mu: 0.0

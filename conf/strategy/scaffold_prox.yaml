name: scaffold_prox
_target_: strategies.scaffold_prox.ScaffoldProx
mu: 0.01
safeguard: true

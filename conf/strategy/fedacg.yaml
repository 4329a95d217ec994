name: fedacg
_target_: strategies.fedacg.FedAcg
momentum: 0.85
mu: 0.002

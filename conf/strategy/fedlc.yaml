name: fedlc
_target_: strategies.fedlc.FedLc
tau: 1.0

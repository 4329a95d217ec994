name: fedlc
_target_: strategies.fedlc.FedLc
tau: 1.0
absent: 1.0

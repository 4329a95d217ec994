name: fedpa
_target_: strategies.fedpa.FedPa
shrinkage: 0.01
warmup: 10

name: fedpa
_target_: strategies.fedpa.FedPa
shrinkage: 0.01 # rho
warmup: 10 # first rounds, which are FedAvg

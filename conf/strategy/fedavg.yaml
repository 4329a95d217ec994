name: fedavg
_target_: strategies.fedavg.FedAvg

name: fedrod
_target_: strategies.fedrod.FedRod

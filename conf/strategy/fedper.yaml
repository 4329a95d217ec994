name: fedper
_target_: strategies.fedper.FedPer

name: fedbn
_target_: strategies.fedbn.FedBn

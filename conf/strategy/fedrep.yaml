name: fedrep
_target_: strategies.fedrep.FedRep
head_epochs: 1

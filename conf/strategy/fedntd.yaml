name: fedntd
_target_: strategies.fedntd.FedNtd
beta: 1.0
temperature: 1.0

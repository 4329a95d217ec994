name: fedbuff
_target_: strategies.fedbuff.FedBuff
buffer: null
exponent: 0.5

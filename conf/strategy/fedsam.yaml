name: fedsam
_target_: strategies.fedsam.FedSam
rho: 0.1

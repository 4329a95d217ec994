name: fedsub
_target_: strategies.fedsub.FedSub
ratio: 0.2
projector: coordinate
period: 1

name: ssf
_target_: strategies.ssf.Ssf
ratio: 0.2
projector: coordinate
period: 1

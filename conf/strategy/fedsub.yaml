name: fedsub
_target_: strategies.fedsub.FedSub
ratio: 0.2 # share of each matrix's columns in a round's subspace
projector: coordinate # or orthogonal, for small models
period: 1 # rounds that share a subspace

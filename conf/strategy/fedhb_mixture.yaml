name: fedhb_mixture
_target_: strategies.fedhb_mixture.FedHbMixture
clusters: 2
variance: 0.1
start: best

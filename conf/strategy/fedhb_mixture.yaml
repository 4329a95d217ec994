name: fedhb_mixture
_target_: strategies.fedhb_mixture.FedHbMixture
clusters: 2 # prototypes
variance: 0.1 # of clients' weights around a prototype
start: best # the prototype with the lowest local loss, or their mean

name: fedclust
_target_: strategies.fedclust.FedClust
clusters: null

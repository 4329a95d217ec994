name: ifca
_target_: strategies.ifca.Ifca
clusters: null

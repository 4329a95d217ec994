name: fedprism
_target_: strategies.fedprism.FedPrism
clusters: null
top: 2 # clusters that a client belongs to
tau: 1.0 # temperature of the assignment
alpha: 0.5 # the global model's share of the backbone; 0 is the ablation without it
adaptive_alpha: false # doubles the download
gamma: 0.1 # weight of the private part; 0 is the ablation without it
routing: true # false is the ablation without the specialist
temperature: 1.0 # of the specialist's confidence

name: fedhb_niw
_target_: strategies.fedhb_niw.FedHbNiw
keep: 0.999 # chance that a weight column is kept in a step
strength: 1.0 # scales the pull towards the prior's mean
literal: false # true: the paper's scaling and shrinkage
learn_variance: true
draws: 0 # Student-t draws behind a global prediction; 0 uses the mean

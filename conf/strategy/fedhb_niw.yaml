name: fedhb_niw
_target_: strategies.fedhb_niw.FedHbNiw
keep: 0.999
strength: 1.0
literal: false
learn_variance: true
draws: 0

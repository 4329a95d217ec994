name: adam
lr: 0.01
beta1: 0.9
beta2: 0.99
tau: 1.0e-3
warmup_rounds: 0
decay_rounds: null

name: adagrad
lr: 0.01
tau: 1.0e-3
warmup_rounds: 0
decay_rounds: null

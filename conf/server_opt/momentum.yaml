name: momentum
lr: 1.0
beta: 0.9
warmup_rounds: 0
decay_rounds: null

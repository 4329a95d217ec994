name: sgd
lr: 1.0
warmup_rounds: 0
decay_rounds: null

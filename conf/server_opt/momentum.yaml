name: momentum
lr: 1.0
beta: 0.9

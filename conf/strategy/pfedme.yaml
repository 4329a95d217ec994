name: pfedme
_target_: strategies.pfedme.PFedMe
strength: 15.0
inner_steps: 5
inner_lr: 0.01
beta: 1.0

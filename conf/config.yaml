defaults:
  - _self_
  - strategy: fedavg
  - aggregator: mean
  - server_opt: sgd
  - codec: none
  - attack: none
  - model: linear # a task may override these two with its own default
  - partition: dirichlet
  - task: digits
  - experiment: null

experiment: null
clients: null # null: every node under `flwr run`, otherwise 10 or the natural sites
fraction: 1.0 # share of the clients that train in a round
rounds: 20
seed: 0

local:
  epochs: 1 # setting steps replaces epochs, and the reverse
  steps: null
  batch_size: 16
  accumulate: 1 # batches whose gradients make one step
  lr: 0.1
  optimizer: sgd # or adamw
  momentum: 0.0
  weight_decay: 0.0
  clip: null # largest gradient norm
  schedule: constant # or linear, cosine: over rounds, not within one
  schedule_rounds: null # null: `rounds`
  schedule_floor: 0.1 # the last rate, as a share of lr
  class_weights: none # or balanced
  own_buffers: false # true: each client keeps its own BatchNorm statistics

eval_every: 1 # the last round is always evaluated
max_loss: 1.0e+4 # a median training loss above this has diverged

early_stopping:
  patience: null # evaluations without a new best
  metric: val_loss

faults:
  timeout: 3600.0 # seconds to wait for a round's replies
  connect_timeout: 300.0 # seconds to wait for nodes that are not connected
  min_replies: 1
  lost_state: stop # or reset: start the algorithm's memory again, and keep the model
  dropout: 0.0 # simulated: share of a cohort whose reply is lost
  stragglers: 0.0 # simulated: share of a cohort that takes fewer steps
  straggler_work: 0.5 # share of its steps that a straggler takes
  keep_stragglers: true

privacy:
  noise: null # differential privacy: the noise's deviation, in units of clip
  clip: 1.0 # largest norm of a client's update
  delta: 1.0e-5
  max_epsilon: null # stop before the round that would pass it
  secure_aggregation: false
  secure_range: 64.0 # largest masked value, in units of the model's largest

personal:
  finetune: false # true: each client fine-tunes its model before it is scored
  epochs: 5 # of fine-tuning, and of a new client's adaptation
  lr: null # null: local.lr
  new_clients: 0 # held out of training, then scored after adaptation
  every: 10 # rounds between scores that need the clients' own models

wandb:
  mode: disabled # or offline, online
  project: undrift
  entity: null
  group: null # null: the multirun or sweep, if there is one

engine: local
workers: 1 # clients that train at once
threads: 1 # torch threads for each; changes rounding
device: auto
precision: fp32

out: null # null: a new folder under runs/
resume: null
compatibility: 2

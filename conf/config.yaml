defaults:
  - _self_
  - strategy: fedavg
  - aggregator: mean
  - server_opt: sgd
  - codec: none
  - attack: none
  - refit: none
  - model: linear
  - partition: dirichlet
  - task: digits
  - experiment: null

experiment: null
clients: null
fraction: 1.0
rounds: 20
seed: 0
fold: 0
split_seed: null
holdout: true
stratify: true
metric: null
init: null
probe_model: true
site_effect: null

local:
  epochs: 1
  steps: null
  batch_size: 16
  batch_share: null
  accumulate: 1
  lr: 0.1
  optimizer: sgd
  momentum: 0.0
  weight_decay: 0.0
  clip: null
  schedule: constant
  schedule_rounds: null
  schedule_floor: 0.1
  class_weights: none
  own_buffers: false

eval_every: 1
max_loss: 1.0e+4

early_stopping:
  patience: null
  metric: null

faults:
  timeout: 3600.0
  connect_timeout: 300.0
  rejoin_timeout: 0.0
  min_replies: 1
  lost_state: stop
  dropout: 0.0
  stragglers: 0.0
  straggler_work: 0.5
  keep_stragglers: true

clock:
  spread: null
  speed: 1000.0
  bandwidth: 1.0e+7

privacy:
  unit: client
  epsilon: null
  noise: null
  clip: 1.0
  delta: 1.0e-5
  max_epsilon: null
  planned_rounds: null
  min_signal: 0.5
  score_share: 0.1
  secure_aggregation: false
  secure_range: 64.0

policy:
  min_rows: 5

personal:
  finetune: false
  epochs: 5
  lr: null
  checked: true
  new_clients: 0
  every: 10

wandb:
  mode: disabled
  project: undrift
  entity: null
  group: null

engine: local
workers: 1
threads: 1
device: auto
precision: fp32
auto_precision: null

write_tables: true
out: null
resume: null

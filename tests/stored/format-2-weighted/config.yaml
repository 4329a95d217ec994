experiment: null
strategy:
  name: newton
  _target_: strategies.newton.Newton
  penalty: 0.0
aggregator:
  name: mean
  _target_: strategies.parts.aggregator.Mean
server_opt:
  warmup_rounds: 0
  decay_rounds: null
  name: sgd
  lr: 1.0
codec:
  name: none
attack:
  name: none
refit:
  name: none
task:
  path: /tmp/weighted/data
  validation: 0.0
  sites: null
  subset: null
  group: null
  time: null
  columns: null
  encoding: null
  decimal: auto
  missing: null
  label: outcome
  target: class
  standardize: true
  positive: null
  id: null
  schema: null
  name: table
  ignore: []
  categories: []
  indicators: false
model:
  head: null
  name: linear
partition:
  name: dirichlet
  alpha: 0.5
  balanced: false
clients: 2
fraction: 1.0
rounds: 20
seed: 0
fold: 0
split_seed: null
metric: null
init: null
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
  class_weights: balanced
  own_buffers: false
eval_every: 1
max_loss: 10000.0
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
  bandwidth: 10000000.0
privacy:
  unit: client
  epsilon: null
  noise: null
  clip: 1.0
  delta: 1.0e-05
  max_epsilon: null
  planned_rounds: null
  score_share: 0.1
  secure_aggregation: false
  secure_range: 64.0
personal:
  finetune: false
  epochs: 5
  lr: null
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
out: /tmp/weighted/r
resume: null
compatibility: 2
format_version: 2
run_id: 8c1e39012dcf7e30
data_fingerprint: c71e338c0b2c5184c8763a8d360db840b4d4506c89a778a540835ed4ba816ef7
own_code: ''
versions:
  undrift: 0.1.0
  flwr: 1.42.0
  torch: 2.13.0+cpu
  numpy: 2.4.6
  transformers: 5.27.1
  datasets: 5.2.0
  hydra-core: 1.3.8

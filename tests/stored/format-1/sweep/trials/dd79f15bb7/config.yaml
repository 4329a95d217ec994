experiment: null
strategy:
  name: fedprox
  _target_: strategies.fedprox.FedProx
  mu: 0.01
  schedule: constant
  mu_start: 0.0
  mu_step: 0.1
  ramp_rounds: 2
aggregator:
  name: mean
  _target_: strategies.parts.aggregator.Mean
server_opt:
  name: sgd
  lr: 1.0
codec:
  name: none
attack:
  name: none
task:
  path: /tmp/study/patients.csv
  validation: 0.1
  subset: null
  label: outcome
  target: class
  group: null
  standardize: true
  name: table
  ignore: []
  categories: []
  decimal: auto
model:
  name: mlp
  hidden: 4
partition:
  name: natural
  column: site
clients: 3
fraction: 1.0
rounds: 2
seed: 0
local:
  epochs: 1
  steps: null
  batch_size: 16
  accumulate: 1
  lr: 0.4985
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
max_loss: 10000.0
early_stopping:
  patience: null
  metric: val_loss
faults:
  timeout: 3600.0
  connect_timeout: 300.0
  min_replies: 1
  lost_state: stop
  dropout: 0.0
  stragglers: 0.0
  straggler_work: 0.5
  keep_stragglers: true
privacy:
  noise: null
  clip: 1.0
  delta: 1.0e-05
  max_epsilon: null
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
  group: sweep
engine: local
workers: 1
threads: 1
device: auto
precision: fp32
out: /tmp/study/sweep/trials/dd79f15bb7
resume: null
format_version: 1
run_id: aba395175189eef3
data_fingerprint: da189b56b766c242153a136f69db78e66fbe08144f80888bb81f91332ccb8691
own_code: ''
versions:
  undrift: 0.1.0
  flwr: 1.42.0
  torch: 2.13.0+cpu
  numpy: 2.4.6
  transformers: 5.27.1
  datasets: 5.2.0
  hydra-core: 1.3.8

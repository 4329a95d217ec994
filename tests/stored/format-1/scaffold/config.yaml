experiment: null
strategy:
  name: scaffold
  _target_: strategies.scaffold.Scaffold
  option: 2
task:
  path: null
  validation: 0.1
  name: digits
model:
  name: linear
partition:
  name: dirichlet
  alpha: 0.5
  balanced: false
clients: 2
fraction: 1.0
rounds: 2
seed: 0
local:
  epochs: 1
  steps: null
  batch_size: 16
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
engine: local
workers: 1
threads: 1
device: auto
precision: fp32
out: /data/run
resume: null
format_version: 1
run_id: ddf0b0b0128b84fd
data_fingerprint: 5e0c1d0640dc3938f4b69120cc0fc779efe389bf19c75fe52f6112e331436bd7
versions:
  undrift: 0.1.0
  flwr: 1.42.0
  torch: 2.13.0+cpu
  numpy: 2.4.6
  transformers: 5.27.1
  datasets: 5.2.0
  hydra-core: 1.3.8

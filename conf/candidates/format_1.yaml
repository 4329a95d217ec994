# The preset of version 0.1.0. A choice that it began goes on with these.
trials: 5
arguments:
  - local.lr*=1,3,0.3,10,0.1
candidates:
  fedavg:
    arguments: [strategy=fedavg]
  scaffold:
    arguments: [strategy=scaffold]
    at_least: {skew: 0.1}
  fedavg_ridge:
    arguments: [strategy=fedavg, refit=ridge]
    at_least: {skew: 0.1}
  feddyn_ridge:
    arguments: [strategy=feddyn, refit=ridge]
    at_least: {skew: 0.1, body: 0.5, rows: 5000}
  fedacg_ridge:
    arguments: [strategy=fedacg, refit=ridge]
    at_least: {skew: 0.1, body: 0.5, rows: 5000}
  newton:
    arguments: [strategy=newton, "strategy.penalty=1,10,0.1"]
    without: [local.lr]
    at_most: {body: 0}
  fednova:
    arguments: [strategy=fednova]
    at_least: {imbalance: 5}
  fedavg_finetuned:
    arguments: [strategy=fedavg, personal.finetune=true]
  fedper:
    arguments: [strategy=fedper]
    at_least: {skew: 0.1, body: 0.5}
trees:
  - {learning_rate: 0.1}
  - {learning_rate: 0.05, max_depth: 3}
  - {learning_rate: 0.1, max_depth: 1}
  - {learning_rate: 0.03, max_depth: 6}
  - {learning_rate: 0.1, max_depth: 2}

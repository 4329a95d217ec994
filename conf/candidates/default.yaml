# What `undrift choose` tries. To change it, copy this file and add candidates=FILE to the command.
#
# Arguments are those of `undrift sweep`: one value is fixed, and a list or an interval is tuned.
# KEY*=VALUES multiplies the value that the run would otherwise have. Your command's own arguments
# replace these.

# The most settings that any method may try on one split.
trials: 5

# Unless you give `rounds`, a method trains until validation stops improving, for at most so many
# times the usual rounds.
most_rounds: 5

# For every candidate, and for training alone and pooled.
arguments:
  - local.lr*=1,3,0.3,10,0.1

# A candidate runs only if the data reach its `at_least` and stay within its `at_most`:
#   skew       the label skew that `undrift partition` prints, from 0 to 1
#   imbalance  the largest client's rows over the median client's
#   body       the share of the model's weights that lie outside its head
#   classes, clients, rows
# `without` names those of the arguments above that mean nothing to it. `model` is tried unless you
# fix another. `follows` names an earlier candidate whose model it only refits or fine-tunes, so that
# one run serves both. They run in this order, so the cheap ones come first.
candidates:
  newton:
    arguments: [strategy=newton, "strategy.penalty=1,10,0.1"]
    model: linear
    without: [local.lr]
  newton_intercepts:
    arguments: [strategy=newton, site_effect=intercept, "strategy.penalty=1,10,0.1"]
    model: linear
    without: [local.lr]
  fedavg:
    arguments: [strategy=fedavg]
  fedavg_finetuned:
    arguments: [strategy=fedavg, personal.finetune=true]
    follows: fedavg
  fedavg_ridge:
    arguments: [strategy=fedavg, refit=ridge]
    follows: fedavg
    at_least: {skew: 0.1}
  scaffold:
    arguments: [strategy=scaffold]
    at_least: {skew: 0.1}
  fedavg_mlp:
    arguments: [strategy=fedavg]
    model: mlp
  fednova:
    arguments: [strategy=fednova]
    at_least: {imbalance: 5}
  fedper:
    arguments: [strategy=fedper]
    at_least: {skew: 0.1, body: 0.5}
  # On images these gained 2 to 4 points over the same with FedAvg, which it takes thousands of rows
  # to show. Without a body, a refit leaves nothing of what the strategy trained.
  feddyn:
    arguments: [strategy=feddyn]
    at_least: {skew: 0.1, body: 0.5, classes: 3, rows: 5000}
  feddyn_finetuned:
    arguments: [strategy=feddyn, personal.finetune=true]
    follows: feddyn
    at_least: {skew: 0.1, body: 0.5, classes: 3, rows: 5000}
  feddyn_ridge:
    arguments: [strategy=feddyn, refit=ridge]
    follows: feddyn
    at_least: {skew: 0.1, body: 0.5, classes: 3, rows: 5000}
  fedacg_ridge:
    arguments: [strategy=fedacg, refit=ridge]
    at_least: {skew: 0.1, body: 0.5, classes: 3, rows: 5000}

# For tables: the settings that scikit-learn's histogram gradient boosting tries, in order.
trees:
  - {learning_rate: 0.1}
  - {learning_rate: 0.05, max_depth: 3}
  - {learning_rate: 0.1, max_depth: 1}
  - {learning_rate: 0.03, max_depth: 6}
  - {learning_rate: 0.1, max_depth: 2}

# For `undrift sweep study=ag_news`. The first three lists make 12 problems, which share the trials.
trials: 20
arguments:
  - partition=iid,dirichlet
  - partition.alpha=0.1,0.5,1.0
  - clients=5,10,20
  - task=ag_news
  - strategy=fedprox
  - rounds=5
  - local.epochs=5,10,15
  - fraction=0.2,0.5,0.8
  - local.lr=0.001,0.01,0.1
  - strategy.mu=0.0,0.1,0.5

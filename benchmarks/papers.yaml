# The tables that papers.py trains. `small` is added to `settings` under --small.
# A method's own `trials` vary constants that are ours, and count against the same budget.

ssf_cifar100:
  data: cifar100
  settings: experiment=ssf_cifar100
  small: model=mlp rounds=200 eval_every=200 local.lr=0.03
  scores: [test_accuracy]
  methods:
    SCAFFOLD: {settings: strategy=scaffold}
    SSF: {settings: strategy=ssf, published: 45.43}
    FedAvg: {settings: strategy=fedavg, published: 34.35}
    FedSub: {settings: strategy=fedsub, published: 23.17}

crf_cifar10: &crf
  data: cifar10
  settings: experiment=crf_cifar10 eval_every=100
  small: model=mlp rounds=15 local.lr=0.03
  scores: [test_accuracy]
  methods:
    CRF-FedAvg:
      settings: strategy=fedavg
      # The defaults trust every honest client fully. These weigh them by their likeness.
      trials: &weighing
        - aggregator.bias=1 aggregator.cosine_weight=2 aggregator.distance_weight=1
          aggregator.norm_weight=0.5 aggregator.coupling=1
    CRF-FedProx: {settings: strategy=fedprox, trials: *weighing}
    FedAvg: {settings: aggregator=mean}
    FedProx: {settings: aggregator=mean strategy=fedprox}
    FedNova: {settings: aggregator=mean strategy=fednova}
    RFA: {settings: aggregator=rfa}
    Geometric median: {settings: aggregator=geometric_median}
    Trimmed mean: {settings: aggregator=trimmed_mean}
    Krum: {settings: aggregator=krum}

crf_cifar10_extreme:
  <<: *crf
  settings: experiment=crf_cifar10 eval_every=100 partition.alpha=0.003

crf_cifar100:
  <<: *crf
  data: cifar100
  settings: experiment=crf_cifar100 eval_every=100

crf_cifar100_extreme:
  <<: *crf
  data: cifar100
  settings: experiment=crf_cifar100 eval_every=100 partition.alpha=0.003

fedhb_cifar100: &fedhb
  data: cifar100
  settings: experiment=fedhb_cifar100 eval_every=320
  small: model=mlp rounds=160 local.lr=0.01 personal.epochs=2 personal.checked=false
  scores: [test_accuracy, personal_accuracy, new_client_accuracy]
  methods:
    FedHB, NIW: {settings: strategy=fedhb_niw, trials: [strategy.strength=10]}
    FedHB, mixture: {settings: strategy=fedhb_mixture, trials: [strategy.variance=0.01]}
    FedAvg: {settings: strategy=fedavg personal.finetune=true}
    FedProx: {settings: strategy=fedprox personal.finetune=true}
    FedBABU: {settings: strategy=fedbabu}
    FedPA: {settings: strategy=fedpa personal.finetune=true}
    FedBE: {settings: strategy=fedbe strategy.epochs=1 personal.finetune=true}

fedhb_cifar100_c:
  <<: *fedhb
  settings: experiment=fedhb_cifar100_c eval_every=320
  small: model=mlp rounds=160 local.lr=0.03 personal.epochs=2 personal.checked=false
  scores: [test_accuracy, unseen_accuracy, personal_accuracy, new_client_accuracy]

fedprism_cifar100: &fedprism
  data: cifar100
  settings: experiment=fedprism_cifar100 eval_every=100 personal.every=100
  small: rounds=30 local.epochs=3
  scores: [personal_accuracy, test_accuracy]
  methods:
    FedPrism:
      settings: strategy=fedprism
      published: 39.91
      trials: &softer [strategy.temperature=4 strategy.mix=logits]
    FedAvg: {settings: strategy=fedavg, published: 13.48}
    Local: &local {settings: strategy=local}
    IFCA: &ifca {settings: strategy=ifca}
    FedClust: &fedclust {settings: strategy=fedclust}
    FedAMP: &fedamp {settings: strategy=fedamp}

fedprism_fashion_mnist:
  <<: *fedprism
  data: fashion_mnist
  settings: experiment=fedprism_fashion_mnist eval_every=100 personal.every=100
  methods:
    FedPrism: {settings: strategy=fedprism, published: 95.66, trials: *softer}
    FedAvg: {settings: strategy=fedavg}
    Local: {<<: *local, published: 95.05}
    IFCA: *ifca
    FedClust: *fedclust
    FedAMP: *fedamp

# Our own methods and parts, under FedPrism's protocol.
best_cifar100:
  <<: *fedprism
  settings: experiment=fedprism_cifar100 eval_every=100 personal.every=100 personal.finetune=true
    personal.lr=0.003 personal.checked=false
  small: local.epochs=2
  methods:
    FedAvg: {settings: strategy=fedavg}
    FedACG: {settings: strategy=fedacg}
    FedDyn: {settings: strategy=feddyn}

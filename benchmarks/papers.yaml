# The tables that papers.py trains. `small` is added to `settings` under --small.
# A method's own `trials` vary constants that are ours, and count against the same budget.

ssf_cifar100:
  data: cifar100
  settings: experiment=ssf_cifar100
  small: model=lenet rounds=400 eval_every=400 local.lr=0.05
  scores: [test_accuracy]
  methods:
    SCAFFOLD: {settings: strategy=scaffold}
    SSF: {settings: strategy=ssf, published: 45.43, trials: [strategy.ratio=0.5]}
    FedAvg: {settings: strategy=fedavg, published: 34.35}
    FedSub: {settings: strategy=fedsub, published: 23.17, trials: [strategy.ratio=0.5]}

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
  small: model=lenet rounds=60 local.lr=0.03 personal.epochs=2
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
  scores: [test_accuracy, unseen_accuracy, personal_accuracy, new_client_accuracy]

fedprism_cifar100: &fedprism
  data: cifar100
  settings: experiment=fedprism_cifar100 eval_every=100 personal.every=100
  small: rounds=30 local.epochs=3
  scores: [personal_accuracy, test_accuracy]
  methods:
    FedPrism: {settings: strategy=fedprism, published: 39.91}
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
    FedPrism: {settings: strategy=fedprism, published: 95.66}
    FedAvg: {settings: strategy=fedavg}
    Local: {<<: *local, published: 95.05}
    IFCA: *ifca
    FedClust: *fedclust
    FedAMP: *fedamp

# Our own methods and parts, under FedPrism's protocol.
best_cifar100:
  <<: *fedprism
  methods:
    FedAvg, fine-tuned: {settings: strategy=fedavg personal.finetune=true}
    FedAvg, refitted and fine-tuned: {settings: strategy=fedavg refit=ridge personal.finetune=true}
    FedDyn, fine-tuned: {settings: strategy=feddyn personal.finetune=true}
    FedACG, fine-tuned: {settings: strategy=fedacg personal.finetune=true}
    SCAFFOLD, fine-tuned: {settings: strategy=scaffold personal.finetune=true}
    FedBABU: {settings: strategy=fedbabu}

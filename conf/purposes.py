"""The shipped strategies, by the problem that they set out to solve."""

PURPOSES = {
    "the baseline": "fedavg",
    "clients drift apart in a round": "scaffold fedprox scaffold_prox feddyn fedacg fedsam fedpa",
    "clients lack some labels": "fedlc fedntd moon feddecorr fedbe",
    "clients differ in size or speed": "fednova fedbuff",
    "traffic is costly": "ssf fedsub",
    "some clients are served badly": "qffl",
    "a linear model must be exact": "newton",
    "each client wants its own model": "local fedper fedrep fedbabu fedrod ditto pfedme fedamp "
    "fedhb_niw",
    "clients' inputs differ": "fedbn",
    "clients fall into groups": "fedprism ifca fedclust fedhb_mixture",
}

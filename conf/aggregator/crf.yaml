name: crf
_target_: strategies.parts.crf.Crf
labels: [0.0, 0.25, 1.0] # the levels of reliability
bias: 1.0
cosine_weight: 2.0
distance_weight: 1.0
norm_weight: 0.5
coupling: 1.0 # of the pairwise term
iterations: 10
neighbours: null # null: every pair; a count: the sparse graph, for large cohorts

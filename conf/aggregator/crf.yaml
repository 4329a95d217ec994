name: crf
_target_: strategies.parts.crf.Crf
labels: [0.0, 0.25, 1.0]
bias: 5.75
cosine_weight: 7.75
distance_weight: 1.75
norm_weight: 1.75
coupling: 0.25
iterations: 10
neighbours: null

name: geometric_median
_target_: strategies.parts.robust.GeometricMedian
iterations: 100

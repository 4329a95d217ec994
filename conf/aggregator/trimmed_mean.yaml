name: trimmed_mean
_target_: strategies.parts.robust.TrimmedMean
trim: 0.2

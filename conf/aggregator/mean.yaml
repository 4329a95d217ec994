name: mean
_target_: strategies.parts.aggregator.Mean

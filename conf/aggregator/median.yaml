name: median
_target_: strategies.parts.robust.Median

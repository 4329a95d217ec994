name: rfa
_target_: strategies.parts.robust.Rfa
iterations: 4

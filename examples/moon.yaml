# @package strategy
_target_: moon.Moon
mu: 1.0
temperature: 0.5

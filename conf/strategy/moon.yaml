name: moon
_target_: strategies.moon.Moon
mu: 1.0
temperature: 0.5

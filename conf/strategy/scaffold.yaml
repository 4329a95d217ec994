name: scaffold
_target_: strategies.scaffold.Scaffold
option: 2
damping: 1.0
layers: null
safeguard: true

name: scaffold
_target_: strategies.scaffold.Scaffold
option: 2

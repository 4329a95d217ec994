name: scaffold
_target_: strategies.scaffold.Scaffold
option: 2 # 1: an extra pass for the gradient at the global model; 2: reuse the local steps

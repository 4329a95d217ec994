name: local
_target_: strategies.local.Local

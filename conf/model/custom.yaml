name: custom
_target_: null

name: custom
_target_: null
column: null

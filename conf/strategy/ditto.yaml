name: ditto
_target_: strategies.ditto.Ditto
strength: 0.1

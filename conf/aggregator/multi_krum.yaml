name: multi_krum
_target_: strategies.parts.robust.MultiKrum
attackers: 1

name: krum
_target_: strategies.parts.robust.Krum
attackers: 1

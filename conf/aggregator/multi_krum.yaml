name: multi_krum
_target_: strategies.parts.robust.MultiKrum
attackers: 1 # how many to withstand; a cohort needs twice that, plus 3

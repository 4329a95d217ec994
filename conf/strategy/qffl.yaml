name: qffl
_target_: strategies.qffl.QFfl
q: 0.1

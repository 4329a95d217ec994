name: feddecorr
_target_: strategies.feddecorr.FedDecorr
beta: 0.1

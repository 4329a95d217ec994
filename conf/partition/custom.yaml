name: custom
_target_: null # a flwr-datasets partitioner
column: null # partition by this column, not by the label

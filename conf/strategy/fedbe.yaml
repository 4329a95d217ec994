name: fedbe
_target_: strategies.fedbe.FedBe
server_data: null # a file of unlabelled examples; null: the validation set's inputs
draws: 10
epochs: 20
batch_size: 128
lr: 0.01

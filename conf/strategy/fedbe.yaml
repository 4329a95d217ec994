name: fedbe
_target_: strategies.fedbe.FedBe
server_data: null
draws: 10
epochs: 20
batch_size: 128
lr: 0.01

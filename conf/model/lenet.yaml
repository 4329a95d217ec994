name: lenet
norm: none # none, batch or group

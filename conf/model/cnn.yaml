name: cnn
norm: none # none, batch or group

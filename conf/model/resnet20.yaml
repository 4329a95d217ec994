name: resnet20
norm: batch # none, batch or group

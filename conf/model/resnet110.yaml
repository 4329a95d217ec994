name: resnet110
norm: batch # none, batch or group

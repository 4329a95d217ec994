name: resnet20
norm: batch

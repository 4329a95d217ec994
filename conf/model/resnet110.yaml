name: resnet110
norm: batch

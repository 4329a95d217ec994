name: cnn
norm: none

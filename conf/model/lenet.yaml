name: lenet
norm: none

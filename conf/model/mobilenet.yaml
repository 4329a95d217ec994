name: mobilenet
norm: batch

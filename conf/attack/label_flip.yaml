name: label_flip
fraction: 0.2

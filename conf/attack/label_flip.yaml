name: label_flip
fraction: 0.2 # share of the clients that attack

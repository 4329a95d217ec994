name: sign_flip
fraction: 0.2 # share of the clients that attack
scale: 5.0

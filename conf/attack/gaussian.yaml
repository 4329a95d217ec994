name: gaussian
fraction: 0.2 # share of the clients that attack
scale: 5.0 # the norm of the noise over that of the honest update

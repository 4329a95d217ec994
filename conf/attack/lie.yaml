name: lie
fraction: 0.2 # share of the clients that attack
scale: 1.5 # deviations below the mean

name: lie
fraction: 0.2
scale: 1.5

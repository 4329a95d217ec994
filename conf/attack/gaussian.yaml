name: gaussian
fraction: 0.2
scale: 5.0

name: quantity
alpha: 0.5

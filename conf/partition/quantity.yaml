name: quantity
alpha: 0.5 # smaller gives more unequal sizes

name: dirichlet
alpha: 0.5 # smaller is more skewed

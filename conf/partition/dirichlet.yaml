name: dirichlet
alpha: 0.5
balanced: false

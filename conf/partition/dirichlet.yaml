name: dirichlet
alpha: 0.5 # smaller is more skewed
balanced: false # true: a client with an even share of the rows gets no more classes

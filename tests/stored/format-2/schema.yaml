labels: [ill, well]
columns:
  age: {min: 18, max: 90}
  dose: {min: 0, max: 8}
  ward: {categories: [a, b, c]}

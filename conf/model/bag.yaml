name: bag
embedding: 128
embedding_scale: 100.0
min_tokens: 16

name: gru
embedding: 128
embedding_scale: 100.0
hidden: 256

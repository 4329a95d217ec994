name: topk
ratio: 0.1 # share of the values that are sent

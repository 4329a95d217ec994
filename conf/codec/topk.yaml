name: topk
ratio: 0.1

name: transformer
pretrained: distilbert/distilbert-base-uncased
train: all
lora_rank: 8

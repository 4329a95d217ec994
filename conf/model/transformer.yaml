name: transformer
pretrained: distilbert/distilbert-base-uncased # a hub id or a folder
train: all # or head, lora
lora_rank: 8

"""Data, partitions, models, the local training loop and metrics. Free of Flower and Hydra."""

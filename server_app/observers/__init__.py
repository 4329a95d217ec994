"""What watches a run: the console and wandb."""

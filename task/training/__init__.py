"""The one local training loop, its optimisers and its fast paths."""

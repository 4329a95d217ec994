"""The parts of a deployment that touch Flower's internals."""

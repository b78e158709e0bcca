"""Safe, fast, reshardable checkpoints for PyTorch and PyTorch/XLA."""

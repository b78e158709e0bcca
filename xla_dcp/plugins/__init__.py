"""The classes that plug into `torch.distributed.checkpoint`: thin adapters over the engine."""

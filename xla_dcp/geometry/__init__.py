"""Boxes, byte ranges and shares: pure functions that know nothing of tensors or files."""

"""Nested states: flattening them for a save, and filling them from a checkpoint."""

"""The `xla-dcp` command. Starting it does not import torch."""

from xla_dcp.cli.program import main

__all__ = ["main"]

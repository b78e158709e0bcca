"""A checkpointer for torchtitan: `config.checkpointer = CheckpointManager.Config()`."""

from xla_dcp.integrations.torchtitan import CheckpointManager

__all__ = ["CheckpointManager"]

"""Safe, fast, reshardable checkpoints for PyTorch and PyTorch/XLA."""

from importlib import import_module
from typing import TYPE_CHECKING

from xla_dcp.errors import (
    CheckpointError,
    CheckpointNotFoundError,
    CheckpointWarning,
    CorruptCheckpointError,
    StateMismatchError,
    UntrustedError,
)
from xla_dcp.per_rank import PerRank
from xla_dcp.stats import RestoreReport, Stats

if TYPE_CHECKING:
    from xla_dcp.integrations.dcp.reader import XLALoadPlanner, XLAReader
    from xla_dcp.integrations.dcp.writer import XLASavePlanner, XLAWriter
    from xla_dcp.manager.manager import CheckpointManager
    from xla_dcp.manager.run import Run
    from xla_dcp.restoring.restore import load, restore
    from xla_dcp.saving.save import async_save, save
    from xla_dcp.state.random_state import RandomState
    from xla_dcp.state.trainable import Trainable

# Imported on first use, so that the command line starts without torch.
_LAZY = {
    "CheckpointManager": "manager.manager",
    "RandomState": "state.random_state",
    "Run": "manager.run",
    "Trainable": "state.trainable",
    "XLALoadPlanner": "integrations.dcp.reader",
    "XLAReader": "integrations.dcp.reader",
    "XLASavePlanner": "integrations.dcp.writer",
    "XLAWriter": "integrations.dcp.writer",
    "async_save": "saving.save",
    "load": "restoring.restore",
    "restore": "restoring.restore",
    "save": "saving.save",
}

__all__ = [
    "CheckpointError",
    "CheckpointManager",
    "CheckpointNotFoundError",
    "CheckpointWarning",
    "CorruptCheckpointError",
    "PerRank",
    "RandomState",
    "RestoreReport",
    "Run",
    "StateMismatchError",
    "Stats",
    "Trainable",
    "UntrustedError",
    "XLALoadPlanner",
    "XLAReader",
    "XLASavePlanner",
    "XLAWriter",
    "async_save",
    "load",
    "restore",
    "save",
]

if not TYPE_CHECKING:

    def __getattr__(name):
        if name not in _LAZY:
            raise AttributeError(f"module 'xla_dcp' has no attribute {name!r}")
        return getattr(import_module(f"xla_dcp.{_LAZY[name]}"), name)

    def __dir__():
        return __all__

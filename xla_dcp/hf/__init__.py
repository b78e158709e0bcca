"""Hugging Face transformers. Install it with the `hf` extra."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from xla_dcp.hf.exporting import export
    from xla_dcp.hf.loading import from_pretrained
    from xla_dcp.hf.trainer import CheckpointMixin, Trainer

# Imported on first use, since transformers' Trainer alone takes seconds to import.
_LAZY = {
    "CheckpointMixin": "trainer",
    "Trainer": "trainer",
    "export": "exporting",
    "from_pretrained": "loading",
}

__all__ = [
    "CheckpointMixin",
    "Trainer",
    "export",
    "from_pretrained",
]

if not TYPE_CHECKING:

    def __getattr__(name):
        if name not in _LAZY:
            raise AttributeError(f"module 'xla_dcp.hf' has no attribute {name!r}")
        return getattr(import_module(f"xla_dcp.hf.{_LAZY[name]}"), name)

    def __dir__():
        return __all__

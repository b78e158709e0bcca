"""The figures of one save or restore."""

from __future__ import annotations

import logging
from dataclasses import dataclass
from typing import Literal

_LOG = logging.getLogger("xla_dcp")


@dataclass(frozen=True)
class Stats:
    action: Literal["saved", "restored", "loaded"]
    uri: str
    nbytes: int
    """Over all ranks."""
    pause_seconds: float
    """How long the caller was held up."""
    total_seconds: float

    @property
    def bytes_per_second(self) -> float:
        return self.nbytes / self.total_seconds if self.total_seconds else 0.0

    def __str__(self) -> str:
        return (
            f"{self.action} {self.uri}: {self.nbytes:,} bytes, pause {self.pause_seconds:.3f} s, "
            f"total {self.total_seconds:.3f} s, {self.bytes_per_second / 1e6:,.1f} MB/s"
        )


def logged(stats: Stats) -> Stats:
    _LOG.info("%s", stats)
    return stats

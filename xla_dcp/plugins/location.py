"""The URI of a writer or a reader, which DCP's `checkpoint_id` may change."""

from __future__ import annotations

import threading
from typing import Any

from xla_dcp.errors import CheckpointError
from xla_dcp.stores.uris import Uri, normalize


class Location:
    def __init__(self, uri: Uri | None) -> None:
        self._uri = None if uri is None else normalize(uri)
        # The next async save sets its URI while the thread of the last one is still starting.
        self._of_thread = threading.local()

    def move_to(self, uri: Uri | None) -> None:
        if uri is not None:
            self._uri = self._of_thread.uri = normalize(uri)

    @property
    def uri(self) -> str:
        uri = getattr(self._of_thread, "uri", self._uri)
        if uri is None:
            raise CheckpointError("no URI was given, neither as an argument nor as checkpoint_id")
        return uri

    def __reduce__(self) -> tuple[Any, ...]:
        return Location, (self._uri,)


def is_location(uri: Uri) -> bool:
    try:
        normalize(uri)
    except CheckpointError:
        return False
    return True

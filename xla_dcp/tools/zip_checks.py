"""Checking the CRC-32 of each member of a zip archive that lies in a store."""

from __future__ import annotations

import io
import struct
import zipfile
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from xla_dcp.format.chunks import File

_MAGIC = b"PK\x03\x04"
_END_MAGIC, _END_BYTES = b"PK\x05\x06", 22
_WINDOW_BYTES = 64 << 10
# zipfile trusts the numbers in a directory, so a damaged one fails in many ways.
_BAD_ZIP = (zipfile.BadZipFile, zlib.error, struct.error, EOFError, OSError, OverflowError)
ZIP_ERRORS = (*_BAD_ZIP, ValueError, NotImplementedError, RuntimeError)


class Archive(NamedTuple):
    file: File
    start: int
    length: int

    def is_zip(self) -> bool:
        head = self.file.store.read(self.file.name, self.start, min(self.length, len(_MAGIC)))
        return head == _MAGIC

    def ends_like_zip(self) -> bool:
        if self.length < _END_BYTES:
            return False
        end = self.start + self.length - _END_BYTES
        return self.file.store.read(self.file.name, end, len(_END_MAGIC)) == _END_MAGIC


class Checked(NamedTuple):
    name: str
    start: int
    """Of the member's local header, in the file."""
    length: int
    is_sound: bool | None
    """None if the member was written without a CRC."""


def check_members(archive: Archive, request_bytes: int) -> Iterator[Checked]:
    """A damaged directory raises one of `ZIP_ERRORS`."""
    with io.BufferedReader(_Window(archive), _WINDOW_BYTES) as stream, zipfile.ZipFile(stream) as z:
        for info in z.infolist():
            is_sound = _reads_cleanly(z, info, request_bytes)
            # `torch.serialization.set_crc32_options(False)` leaves zeros.
            verdict = None if not is_sound and not info.CRC else is_sound
            yield Checked(
                info.filename, archive.start + info.header_offset, info.file_size, verdict
            )


def _reads_cleanly(archive: zipfile.ZipFile, info: zipfile.ZipInfo, request_bytes: int) -> bool:
    try:
        with archive.open(info) as member:
            while member.read(request_bytes):
                pass
    except ZIP_ERRORS:
        return False
    return True


class _Window(io.RawIOBase):
    def __init__(self, archive: Archive) -> None:
        self._archive, self._at = archive, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        at = offset + (0, self._at, self._archive.length)[whence]
        if at < 0:
            raise OSError("it points before its own start")
        self._at = at
        return at

    def readinto(self, buffer: Any) -> int:
        file, start, length = self._archive
        out = memoryview(buffer)[: max(0, length - self._at)]
        if len(out):
            file.store.read_into(file.name, start + self._at, out)
        self._at += len(out)
        return len(out)

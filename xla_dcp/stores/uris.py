"""From a URI as people type it to the store that it means."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote

from xla_dcp.errors import CheckpointError
from xla_dcp.stores.base import Store
from xla_dcp.stores.local import LocalStore
from xla_dcp.stores.redaction import public_uri, split_query

Uri = str | os.PathLike[str]
StorageOptions = Mapping[str, Any] | None

_SCHEME = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+(://|::)")
_FILE_SCHEME = re.compile(r"(file|local):(//(localhost(?=/))?|(?=/))", re.IGNORECASE)
_COLLAPSED_BUCKET = re.compile(r"^(gs|gcs|s3|s3a|memory):/(?!/)", re.IGNORECASE)


def open_store(uri: Uri, storage_options: StorageOptions = None) -> Store:
    """The folder at `uri`. Nothing is created or requested yet."""
    text = normalize(uri)
    if not _SCHEME.match(text):
        return LocalStore(text)
    from xla_dcp.stores.remote import open_remote  # Slow to import.

    return open_remote(text, dict(storage_options or {}))


def split(uri: Uri) -> tuple[str, str]:
    """The URI of the parent folder, and the last name. A root has no last name."""
    text = normalize(uri)
    if not _SCHEME.match(text):
        return os.path.split(text)
    whole, query = split_query(text)
    scheme, separator, path = whole.rpartition("://")
    parent, slash, name = path.rpartition("/")
    return (scheme + separator + parent + query, name) if slash else (text, "")


def normalize(uri: Uri) -> str:
    """An absolute local path, or a URI with no trailing slash."""
    if not isinstance(uri, str | os.PathLike):
        raise CheckpointError(f"a checkpoint's URI is a string or a path, not {type(uri).__name__}")
    # A path object for a bucket (universal_pathlib) keeps its scheme only in its text.
    text = str(uri) if _SCHEME.match(str(uri)) else os.fsdecode(uri)
    if not text.strip() or "\0" in text:
        raise CheckpointError(f"'{public_uri(text)}' is not a path or a URI")
    # A space pasted before "gs://" must not make it a local folder.
    text = text.strip() if _SCHEME.match(text.strip()) else text
    # pathlib turns "gs://bucket" into "gs:/bucket", which must not become a local folder.
    text = _COLLAPSED_BUCKET.sub(r"\1://", text)
    if prefix := _FILE_SCHEME.match(text):
        text = _decode_file_uri(text[prefix.end() :])
        if not text:
            raise CheckpointError(f"{prefix[0]!r} names no folder")
    elif _SCHEME.match(text):
        whole, query = split_query(text)
        scheme, separator, path = whole.partition("://")
        return scheme.lower() + separator + path.rstrip("/") + query if separator else text
    return os.path.abspath(os.path.expanduser(text))


def _decode_file_uri(path: str) -> str:
    # `Path.as_uri` escapes spaces and accents, while fsspec's users write them as they are.
    return path if os.path.exists(path) else unquote(path)

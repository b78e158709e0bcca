"""From a URI with a scheme to its store."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from typing import Any

import fsspec

from xla_dcp.errors import CheckpointError
from xla_dcp.stores.base import Store
from xla_dcp.stores.bucket import BucketStore, Client
from xla_dcp.stores.generic import FsspecStore
from xla_dcp.stores.redaction import Redactor, public_uri, split_query
from xla_dcp.stores.retries import Limits, Retrier

_BUCKET_SCHEMES = ("gs", "gcs", "s3", "s3a")
_CACHES = ("blockcache", "cached", "filecache", "simplecache")
_BUCKET_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]*")


def open_remote(uri: str, options: Mapping[str, Any]) -> Store:
    """The folder at a normalized URI. Nothing is requested yet."""
    theirs = dict(options)
    retrier = Retrier(Limits.take_from(theirs), Redactor(uri, theirs))
    shown = public_uri(uri)
    scheme, _, path = uri.partition("://")
    if scheme not in _BUCKET_SCHEMES:
        _check_protocols(uri, shown)
        return FsspecStore(uri, theirs, retrier)
    bucket, _, folder = path.partition("/")
    if "@" in bucket or ":" in bucket or split_query(uri)[1]:
        raise CheckpointError(f"give the credentials for {shown} in storage_options, not the URI")
    if not _BUCKET_NAME.fullmatch(bucket):
        raise CheckpointError(f"{shown} names no bucket; write {scheme}://bucket/folder")
    client = _client_class(scheme, shown)(bucket, theirs, retrier)
    folder = folder.strip("/")
    return BucketStore(client, retrier, folder + "/" if folder else "", shown)


def _client_class(scheme: str, shown: str) -> Callable[[str, dict[str, Any], Retrier], Client]:
    if scheme in ("gs", "gcs"):
        from xla_dcp.stores.gcs import GcsClient

        return GcsClient
    try:
        from xla_dcp.stores.s3 import S3Client
    except ImportError as error:
        raise CheckpointError(f"{shown} needs s3fs: pip install s3fs") from error
    return S3Client


def _check_protocols(uri: str, shown: str) -> None:
    # Before the query, a link of the chain is a protocol, with or without a path.
    for link in re.split(r"::(?=[A-Za-z][\w+.-]+(?:://|::|$))", split_query(uri)[0]):
        protocol = re.split("://|::", link)[0]
        if protocol in _CACHES:
            raise CheckpointError(
                f"{shown} goes through a cache, which could serve a checkpoint that has been"
                f" replaced; leave out '{protocol}::'"
            )
        try:
            fsspec.get_filesystem_class(protocol)
        except (ImportError, ValueError) as error:
            raise CheckpointError(f"cannot open {shown}: {error}") from error

"""What the GCS test server holds and how it answers, apart from sockets and faults."""

from __future__ import annotations

import base64
import itertools
import re
import threading
import time
from dataclasses import dataclass, field

import google_crc32c
import numpy as np

BUCKET = "bucket"
_QUANTUM = 256 << 10
_TIME = "2025-01-01T00:00:00.000Z"


class Refusal(Exception):
    def __init__(self, status, message):
        self.reply = (status, {}, {"error": {"code": status, "message": message}})


@dataclass
class Request:
    kind: str
    """upload, download, stat, list, delete, start (of a resumable upload), part, cancel,
    layout, bucket, rewriteTo or moveTo."""
    method: str
    bucket: str
    name: str
    query: dict
    headers: dict
    to: str = ""
    fault: str | None = None
    size: int = 0
    """Bytes of the object that went either way."""


@dataclass
class Object:
    data: bytes | memoryview
    generation: int
    crc32c: str
    metadata: dict
    written_at: float = field(default_factory=time.monotonic)


@dataclass
class _Session:
    request: Request
    resource: dict
    data: bytearray = field(default_factory=bytearray)
    result: tuple | None = None


class Buckets:
    def __init__(self):
        self.buckets = {BUCKET: {}}
        self.objects = self.buckets[BUCKET]
        self.sessions = {}
        self.lock = threading.RLock()
        self._numbers = itertools.count(1_700_000_000_000_000)
        self.reset_rules()

    def reset_rules(self):
        self.page_size = 1000
        self.seconds_between_writes = 0.0  # To one name. Real GCS wants 1.
        self.location_type = "region"
        self.checks_crc = True

    def put(self, name, data, bucket=BUCKET, metadata=None, crc32c=None):
        stored = Object(data, next(self._numbers), crc32c or _crc32c(data), metadata or {})
        self.buckets[bucket][name] = stored
        return stored

    def answer(self, request, resource, data):
        crc32c = _crc32c(data) if request.kind == "upload" else None  # Outside the lock.
        with self.lock:
            if request.bucket not in self.buckets:
                raise Refusal(404, "The specified bucket does not exist.")
            if request.kind == "upload":
                return self._commit(request, resource, data, crc32c)
            return getattr(self, "_" + request.kind.lower())(request, resource, data)

    def _bucket(self, request, *_):
        return 200, {}, {"name": request.bucket, "locationType": self.location_type}

    _layout = _bucket

    def _find(self, request):
        found = self.buckets[request.bucket].get(request.name)
        if not found or int(request.query.get("generation", found.generation)) != found.generation:
            raise Refusal(404, f"No such object: {request.bucket}/{request.name}")
        return found

    def _stat(self, request, *_):
        return 200, {}, _describe(request.bucket, request.name, self._find(request))

    def _download(self, request, *_):
        data = memoryview(self._find(request).data)
        span = re.fullmatch(r"bytes=(\d*)-(\d*)", request.headers.get("range", ""))
        if not span:
            return 200, {}, data
        start = int(span[1]) if span[1] else max(len(data) - int(span[2]), 0)
        stop = min(int(span[2]) + 1, len(data)) if span[1] and span[2] else len(data)
        if start >= stop:
            raise Refusal(416, "The requested range cannot be satisfied.")
        return 206, {"Content-Range": f"bytes {start}-{stop - 1}/{len(data)}"}, data[start:stop]

    def _list(self, request, *_):
        prefix, delimiter = request.query.get("prefix", ""), request.query.get("delimiter")
        entries = {}
        for name, stored in self.buckets[request.bucket].items():
            if name.startswith(prefix):
                cut = name.find(delimiter, len(prefix)) if delimiter else -1
                entries[name if cut < 0 else name[: cut + 1]] = stored if cut < 0 else None
        names = sorted(name for name in entries if name > request.query.get("pageToken", ""))
        page = names[: min(self.page_size, int(request.query.get("maxResults", 1000)))]
        reply = {
            "kind": "storage#objects",
            "items": [_describe(request.bucket, n, entries[n]) for n in page if entries[n]],
            "prefixes": [name for name in page if not entries[name]],
            "nextPageToken": page[-1] if len(page) < len(names) else None,
        }
        return 200, {}, {key: value for key, value in reply.items() if value}

    def _delete(self, request, *_):
        self._find(request)
        self._check_precondition(request)
        del self.buckets[request.bucket][request.name]
        return 204, {}, b""

    def _rewriteto(self, request, *_):
        source = self._find(request)
        stored = self.put(request.to, source.data, request.bucket, source.metadata, source.crc32c)
        described = _describe(request.bucket, request.to, stored)
        return 200, {}, {**described, "done": True, "resource": described}

    def _moveto(self, request, *_):
        reply = self._rewriteto(request)
        del self.buckets[request.bucket][request.name]
        return reply

    def _start(self, request, resource, _):
        self._check_precondition(request)
        number = f"session{next(self._numbers)}"
        self.sessions[number] = _Session(request, resource)
        path = f"/upload/storage/v1/b/{request.bucket}/o?uploadType=resumable&upload_id={number}"
        return 200, {"Location": f"http://{request.headers['host']}{path}"}, b""

    def _cancel(self, request, *_):
        self.sessions.pop(request.query["upload_id"], None)
        return 499, {}, b""

    def _part(self, request, _, data):
        session = self.sessions.get(request.query["upload_id"])
        if session is None:
            raise Refusal(410, "The upload is gone.")
        if session.result:
            return session.result
        total = _append(session.data, request, data)
        if total != len(session.data):
            return 308, {"Range": f"bytes=0-{len(session.data) - 1}"} if session.data else {}, b""
        resource = dict(session.resource)
        if claimed := re.search(r"crc32c=([^,]+)", request.headers.get("x-goog-hash", "")):
            resource["crc32c"] = claimed[1]
        session.result = self._commit(
            session.request, resource, session.data, _crc32c(session.data)
        )
        session.data = None
        return session.result

    def _check_precondition(self, request):
        current = self.buckets[request.bucket].get(request.name)
        wanted = request.query.get("ifGenerationMatch")
        if wanted is not None and int(wanted) != (current.generation if current else 0):
            raise Refusal(412, "At least one of the pre-conditions you specified did not hold.")
        return current

    def _commit(self, request, resource, data, crc32c):
        current = self._check_precondition(request)
        if current and time.monotonic() - current.written_at < self.seconds_between_writes:
            raise Refusal(429, "The object exceeded the rate limit for object mutation operations.")
        if self.checks_crc and resource.get("crc32c", crc32c) != crc32c:
            raise Refusal(400, f"Provided CRC32C doesn't match calculated CRC32C {crc32c}.")
        stored = self.put(request.name, data, request.bucket, resource.get("metadata"), crc32c)
        return 200, {}, _describe(request.bucket, request.name, stored)


def _append(stored, request, data):
    """Add a part to a resumable upload. Returns the object's size, once the client has said it."""
    header = request.headers.get("content-range", f"bytes 0-{len(data) - 1}/{len(data)}")
    span = re.fullmatch(r"bytes (?:\*|(\d+)-(-?\d+))/(\*|\d+)", header)
    if not span or len(data) != (int(span[2]) - int(span[1]) + 1 if span[1] else 0):
        raise Refusal(400, "Content-Range does not match the body.")
    total = None if span[3] == "*" else int(span[3])
    if span[1]:
        start = int(span[1])
        if start > len(stored):
            raise Refusal(400, f"The offset {start} exceeds the {len(stored)} bytes uploaded.")
        if start + len(data) != total and len(data) < _QUANTUM:
            raise Refusal(400, f"A part must have at least {_QUANTUM} bytes, unless it is last.")
        if request.fault == "partial_part":
            data = data[: len(data) // 2]
        if start + len(data) != total:  # Like GCS, keep whole quanta and report what was kept.
            data = data[: len(data) - len(data) % _QUANTUM]
        stored += data[len(stored) - start :]
    return total


def _crc32c(data):
    crc = google_crc32c.value(np.frombuffer(data, np.uint8))
    return base64.b64encode(crc.to_bytes(4, "big")).decode()


def _describe(bucket, name, stored):
    return {
        "kind": "storage#object",
        "bucket": bucket,
        "name": name,
        "size": str(len(stored.data)),
        "generation": str(stored.generation),
        "crc32c": stored.crc32c,
        "metadata": stored.metadata,
        "timeCreated": _TIME,
        "updated": _TIME,
    }

"""A strict, threaded, in-memory server for GCS's JSON API, with faults on demand.

python -m tests.support.gcs_server --port 0 --latency 0.03 --stream-bytes-per-second 25e6
"""

from __future__ import annotations

import argparse
import email
import itertools
import json
import os
import random
import re
import socket
import ssl
import struct
import subprocess
import threading
import time
from collections import Counter
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit

import numpy as np

from tests.stores.gcs_api import BUCKET, Buckets, Refusal, Request

PASSING_FAULTS = (
    *("429", "503", "410", "499"),
    *("reset", "stall", "short_body", "lost_reply", "damaged_upload"),
)
# Any other status works too. "outage" resets connections; "damaged_download" flips a bit.
OTHER_FAULTS = ("403", "outage", "damaged_download", "partial_part")

_STEP = 1 << 20
_CATCH_UP_SECONDS = 0.02  # Makes up for late wake-ups, but not for a client's pause.
_PATH = re.compile(
    r"(?P<api>/upload|/download)?/storage/v1/b/(?P<bucket>[^/]+)"
    r"(?:(?P<layout>/storageLayout)|(?P<objects>/o/?)(?P<name>(?<=/)[^/]+)?"
    r"(?:/(?P<verb>rewriteTo|moveTo)(?:/b/[^/]+)?/o/(?P<to>[^/]+))?)?/?"
)


class _Link:
    """Says when bytes have passed, at a rate."""

    def __init__(self):
        self._free_at, self._lock = time.monotonic(), threading.Lock()

    def book(self, count, rate):
        with self._lock:
            self._free_at = max(self._free_at, time.monotonic() - _CATCH_UP_SECONDS) + count / rate
            return self._free_at


class GcsServer(Buckets, ThreadingHTTPServer):
    """Use as a context manager. Every public attribute may be set while it runs."""

    daemon_threads = True
    request_queue_size = 512

    def __init__(
        self,
        port=0,
        latency=0.0,
        stream_bytes_per_second=None,
        total_bytes_per_second=None,
        requests_per_second=None,
        certificate=None,
        address="127.0.0.1",
    ):
        Buckets.__init__(self)
        ThreadingHTTPServer.__init__(self, (address, port), _Handler)
        if certificate:
            context, self.scheme = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), "https"
            context.load_cert_chain(certificate)
            self.socket = context.wrap_socket(self.socket, True, do_handshake_on_connect=False)
        self.link = _Link()
        self.endpoint = f"{self.scheme}://{address}:{self.server_port}"
        self.options = {"token": "anon", "project": "test", "endpoint_url": self.endpoint}
        self._active = Counter()
        self.unstall = threading.Event()
        self.reset()
        self.latency, self.stream_bytes_per_second = latency, stream_bytes_per_second
        self.total_bytes_per_second = total_bytes_per_second
        self.requests_per_second = requests_per_second

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.heal()
        self.shutdown()
        self.server_close()

    def reset(self):
        """Back to a fast, healthy server with no history. Objects stay."""
        self.latency, self.stream_bytes_per_second = 0.0, None
        self.total_bytes_per_second = None  # Of all streams together, both ways.
        self.requests_per_second = None  # The excess gets 429. A second's worth may come at once.
        self._busy_until = 0.0
        self.reset_rules()
        self.before = None  # Called with each Request before it is served; it may block.
        self.heal()
        self.reset_counts()

    def heal(self):
        """Stop injecting faults, and drop the requests that are stalled."""
        self._rules, self._rate = [], 0.0
        stalled, self.unstall = self.unstall, threading.Event()
        stalled.set()

    def reset_counts(self):
        self.log = []
        self.peak = Counter()  # The most requests of each kind at once.

    def inject(self, rate, seed=0, faults=PASSING_FAULTS):
        """Fail this share of all requests."""
        self._random, self._faults, self._rate = random.Random(seed), faults, rate

    def fail(self, fault, times=1, kind=None, name="", after=0):
        """Fail `times` requests (None: all) of `kind` whose object's name contains `name`."""
        turns = itertools.repeat(fault) if times is None else [fault] * times
        self._rules.append((kind, name, itertools.chain([None] * after, turns)))

    @property
    def counts(self):
        return Counter(request.kind for request in list(self.log))

    @property
    def fired(self):
        """The kind of each request that met a fault, with that fault."""
        requests = [each for request in list(self.log) for each in (request, *request.items)]
        return [(request.kind, request.fault) for request in requests if request.fault]

    @property
    def bytes_read(self):
        """What the sockets took, which includes what they held when a client hung up."""
        return sum(r.size for r in list(self.log) if r.kind == "download")

    @property
    def bytes_written(self):
        return sum(r.size for r in list(self.log) if r.kind in ("upload", "part"))

    def handle_error(self, request, client_address):
        with suppress(OSError):  # Clients hang up on stalled requests.
            raise

    @contextmanager
    def serving(self, request):
        with self.lock:
            self.log.append(request)
            self._active[request.kind] += 1
            self.peak[request.kind] = max(self.peak[request.kind], self._active[request.kind])
        try:
            yield
        finally:
            with self.lock:
                self._active[request.kind] -= 1

    def choose_fault(self, request):
        with self.lock:
            if self.requests_per_second and request.kind != "batch":  # Its items count.
                now = time.monotonic()
                if self._busy_until > now + 1 - 1 / max(self.requests_per_second, 1):
                    return "429"
                self._busy_until = max(self._busy_until, now) + 1 / self.requests_per_second
            for kind, name, turns in self._rules:
                matches = kind in (None, request.kind) and name in request.name
                if matches and (fault := next(turns, None)):
                    return fault
            if self._rate and self._random.random() < self._rate:
                has_body = request.kind in ("upload", "part")
                apt = [fault for fault in self._faults if has_body or fault != "damaged_upload"]
                return self._random.choice(apt) if apt else None
        return None


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def do_GET(self):
        server = self.server
        if self.path == "/stats":  # For a benchmark in another process. Reading them resets them.
            totals = {"bytes_read": server.bytes_read, "bytes_written": server.bytes_written}
            stats = {"counts": server.counts, "peak": server.peak, **totals}
            server.reset_counts()
            return self._send(None, 200, {}, stats)
        request = self._parse(self.command, self.path)
        if request is None:
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            return self._send(None, *Refusal(400, "This server does not know the call.").reply)
        with server.serving(request):
            reply = self._serve(request)
            if request.kind == "download" and reply:
                return self._send(request, *reply)
        # Counted out first, so that a client's next request never overlaps this one.
        return self._send(request, *reply) if reply else self._reset()

    do_POST = do_PUT = do_DELETE = do_GET

    def _parse(self, method, target):
        url = urlsplit(target)
        path, query = _PATH.fullmatch(url.path), dict(parse_qsl(url.query))
        headers = {key.lower(): value for key, value in self.headers.items()}
        if url.path == "/batch/storage/v1" and self.server.takes_batches:
            return Request("batch", method, "", "", query, headers)
        if not path:
            return None
        name = unquote(path["name"] or "") or query.get("name", "")
        if "upload_id" in query:
            kind = "cancel" if method == "DELETE" else "part"
            session = self.server.sessions.get(query["upload_id"])
            name = session.request.name if session else ""
        elif path["api"] == "/upload":
            kind = "start" if query.get("uploadType") == "resumable" else "upload"
        elif method != "GET":
            kind = "delete" if method == "DELETE" and name else path["verb"]
        elif name:
            kind = "download" if query.get("alt") == "media" else "stat"
        else:
            kind = "list" if path["objects"] else "layout" if path["layout"] else "bucket"
        to = unquote(path["to"] or "")
        return kind and Request(kind, method, path["bucket"], name, query, headers, to)

    def _serve(self, request):
        """The reply, or None to reset the connection."""
        server, length = self.server, int(self.headers.get("Content-Length", 0))
        body = memoryview(np.empty(length, np.uint8))
        head = min(length, 8192)  # Holds the object's name, which the choice of fault may need.
        self._move([body[:head]], self.rfile.readinto)
        resource, start, stop = _unwrap(request, bytes(body[:head]), length)
        request.name = request.name or resource.get("name", "")
        fault = request.fault = server.choose_fault(request)
        if fault == "stall" and request.kind != "download":
            server.unstall.wait()
            return None
        if fault in ("reset", "outage"):
            return None
        self._move([body[head:]], self.rfile.readinto)
        if stop < length and body[-2:] == b"\r\n":  # A line break may follow the last boundary.
            stop -= 2
        data = body[start:stop]
        request.size = len(data)
        if server.before:
            server.before(request)
        time.sleep(server.latency)
        if fault == "damaged_upload" and data:
            data[len(data) // 2] ^= 1
        if fault == "410":
            server.sessions.pop(request.query.get("upload_id"), None)
        reply = self._answer(request, resource, data)
        return None if fault == "lost_reply" else reply

    def _answer(self, request, resource, data):
        try:
            if request.fault and request.fault.isdigit():
                raise Refusal(int(request.fault), "Injected fault.")
            if request.kind == "batch":
                return self._batch(request, bytes(data))
            return self.server.answer(request, resource, data)
        except Refusal as refusal:
            return refusal.reply

    def _batch(self, request, data):
        head = f"Content-Type: {request.headers['content-type']}\r\n\r\n".encode()
        calls, replies = email.message_from_bytes(head + data).get_payload(), []
        if not isinstance(calls, list) or len(calls) > 100:
            raise Refusal(400, "A batch is a multipart message of at most 100 calls.")
        for call in reversed(calls):  # GCS promises no order.
            item = self._parse(*call.get_payload().split()[:2])
            request.items.append(item)
            if fault := self.server.choose_fault(item):
                item.fault = fault if fault.isdigit() else "503"
            if self.server.before:
                self.server.before(item)
            status, _, body = self._answer(item, {}, b"")
            replies.append(
                "--reply\r\nContent-Type: application/http\r\n"
                f"Content-ID: <response-{call['Content-ID'].strip('<>')}>\r\n\r\n"
                f"HTTP/1.1 {status} Status\r\nContent-Type: application/json\r\n\r\n"
                f"{json.dumps(body) if body else ''}\r\n"
            )
        headers = {"Content-Type": "multipart/mixed; boundary=reply"}
        return 200, headers, "".join([*replies, "--reply--\r\n"]).encode()

    def _send(self, request, status, headers, body):
        """The body is JSON, bytes, or the slices of an object."""
        fault, is_json, is_object = (
            request and request.fault,
            type(body) is dict,
            type(body) is list,
        )
        views = body if is_object else [json.dumps(body).encode() if is_json else body]
        length = sum(map(len, views))
        if fault == "damaged_download" and is_object and length:
            views = [bytearray().join(views)]
            views[0][length // 2] ^= 1
        self.send_response(status)
        content_type = "application/json" if is_json else "application/octet-stream"
        headers = {"Content-Type": content_type, "Content-Length": length, **headers}
        for key, value in headers.items():
            self.send_header(key, value)
        unstall = self.server.unstall
        self.end_headers()
        if fault in ("short_body", "stall"):
            views, self.close_connection = [b"".join(views)[: length // 2]], True

        def write_counted(piece):
            request.size += len(piece)  # First, or a client could look before it is counted.
            try:
                return self.wfile.write(piece)
            except OSError:
                request.size -= len(piece)
                raise

        self._move(views, write_counted if is_object else self.wfile.write)
        if fault == "stall":
            unstall.wait()

    def _move(self, views, transfer):
        server = self.server
        caps = {_Link(): server.stream_bytes_per_second, server.link: server.total_bytes_per_second}
        caps = {link: rate for link, rate in caps.items() if rate}
        step = min([_STEP, *(int(rate / 25) + 1 for rate in caps.values())])
        for view in map(memoryview, views):
            for start in range(0, len(view), step):
                piece = view[start : start + step]
                if caps:
                    due = max(link.book(len(piece), rate) for link, rate in caps.items())
                    time.sleep(max(due - time.monotonic(), 0))
                if transfer(piece) != len(piece):
                    raise ConnectionError("the client hung up")

    def _reset(self):
        self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.close_connection = True
        self.connection.close()


def _unwrap(request, head, length):
    """The JSON resource of a request, and where in its body the object's bytes lie."""
    if request.kind == "start":
        return json.loads(head or b"{}"), 0, 0
    if request.query.get("uploadType") != "multipart":
        return {}, 0, length
    boundary = re.search(r'boundary="?([^";]+)', request.headers["content-type"])[1].encode()
    newline = b"\r\n" if head.startswith(b"--%b\r\n" % boundary) else b"\n"
    fence = re.escape(newline + b"--" + boundary)
    found = re.match(rb".*?%b(.*?)%b.*?%b" % (newline * 2, fence, newline * 2), head, re.S)
    return json.loads(found[1]), found.end(), length - len(newline + boundary) - 4


def make_certificate(folder):
    """One file with a key and a certificate for loopback. Clients trust it by SSL_CERT_FILE."""
    path = f"{folder}/loopback.pem"
    command = [
        "openssl",
        "req",
        "-x509",
        "-nodes",
        "-newkey",
        "rsa:2048",
        "-subj",
        "/CN=loopback",
        "-addext",
    ]
    command += ["subjectAltName=IP:127.0.0.1,DNS:localhost", "-keyout", path, "-out", path]
    # A conda Python's folder of libraries, which torch_xla needs, has an OpenSSL of its own.
    environment = {name: value for name, value in os.environ.items() if name != "LD_LIBRARY_PATH"}
    subprocess.run(command, check=True, capture_output=True, env=environment)
    return path


def main():
    parser = argparse.ArgumentParser(description=f"Serve gs://{BUCKET} on loopback.")
    parser.add_argument("--port", type=int, default=0)
    parser.add_argument("--latency", type=float, default=0.0, help="seconds added to a request")
    parser.add_argument("--stream-bytes-per-second", type=float)
    parser.add_argument("--total-bytes-per-second", type=float, help="of all streams together")
    parser.add_argument("--requests-per-second", type=float, help="the excess gets 429")
    parser.add_argument("--certificate", help="serve TLS, with this PEM file of key and chain")
    server = GcsServer(**vars(parser.parse_args()))
    print(server.endpoint, flush=True)
    with suppress(KeyboardInterrupt):
        server.serve_forever()


if __name__ == "__main__":
    main()

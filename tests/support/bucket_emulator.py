"""The subset of Cloud Storage's JSON API that gcsfs uses, on loopback, with generation preconditions and outages.

gcp-storage-emulator ignores `ifGenerationMatch`, so it cannot test a lease.
"""

import asyncio
import base64
import hashlib
import http
import itertools
import json
import threading
import time
import types
import urllib.parse

import fsspec.config
import gcsfs.retry
import pytest

from tests.support import servers

BUCKET = "bucket"


class Outage:
    """Makes a server fail from `start` until `duration_seconds` later."""

    def __init__(self):
        self.end_time = 0.0
        self.failed_request_count = 0
        self._pending_seconds = None

    def start(self, duration_seconds):
        self.end_time = time.monotonic() + duration_seconds

    def start_at_next_request(self, duration_seconds):
        self._pending_seconds = duration_seconds

    def should_fail(self):
        if self._pending_seconds is not None:
            self.start(self._pending_seconds)
            self._pending_seconds = None
        is_active = time.monotonic() < self.end_time
        self.failed_request_count += is_active
        return is_active


class BucketEmulator:
    def __init__(self):
        self.objects = {}  # Object name -> (generation, content).
        self.outage = Outage()
        self.outage_status = 503
        # Both hooks take the operation and the object name. If one returns a status, the client receives that error.
        self.before_request = lambda operation, name: None
        self.after_request = lambda operation, name: None
        self.environment = {}
        self._generations = itertools.count(1000)
        self._lock = threading.Lock()

    def put_object(self, name, content):
        self.objects[name] = (next(self._generations), content)

    def respond(self, method, url, headers, body):
        parsed = urllib.parse.urlsplit(url)
        query = dict(urllib.parse.parse_qsl(parsed.query))
        bucket, has_objects, name = parsed.path.partition("/storage/v1/b/")[2].partition("/o")
        name = urllib.parse.unquote(name.removeprefix("/"))
        if query.get("uploadType") == "resumable":  # The session must then send the object as one chunk.
            session_query = urllib.parse.urlencode({"name": json.loads(body)["name"]})
            return 200, {}, {"Location": f"http://{headers['Host']}{parsed.path}?{session_query}"}
        if method in ("POST", "PUT"):
            operation = "upload"
            name, body = (query["name"], body) if "name" in query else _parse_multipart_upload(headers, body)
        elif method == "DELETE":
            operation = "delete"
        elif query.get("alt") == "media":
            operation = "download"
        else:
            operation = "get" if name or not has_objects else "list"
        if self.outage.should_fail():
            return _make_error(self.outage_status)
        if status := self.before_request(operation, name):
            return _make_error(status)
        if bucket != BUCKET:
            return _make_error(404)
        with self._lock:
            response = self._execute(operation, name, query, headers, body) if has_objects else (200, {"name": bucket})
        if status := self.after_request(operation, name):
            return _make_error(status)
        return response

    def _execute(self, operation, name, query, headers, body):
        generation, content = self.objects.get(name, (0, None))
        if int(query.get("ifGenerationMatch", generation)) != generation:
            return _make_error(412)
        if operation == "list":
            return 200, self._list_objects(query.get("prefix", ""), query.get("delimiter"))
        if operation == "upload":
            self.put_object(name, body)
            return 200, self._get_metadata(name)
        if content is None or int(query.get("generation", generation)) != generation:
            return _make_error(404)
        if operation == "delete":
            del self.objects[name]
            return 204, b""
        if operation == "get":
            return 200, self._get_metadata(name)
        if "Range" not in headers:
            return 200, content
        first, last = headers["Range"].removeprefix("bytes=").split("-")
        return 206, content[int(first) : int(last or len(content)) + 1]

    def _list_objects(self, prefix, delimiter):
        items, prefixes = [], set()
        for name in sorted(name for name in self.objects if name.startswith(prefix)):
            directory, separator, _ = name.removeprefix(prefix).partition("/")
            if delimiter and separator:
                prefixes.add(f"{prefix}{directory}/")
            else:
                items.append(self._get_metadata(name))
        return {"kind": "storage#objects", "items": items, "prefixes": sorted(prefixes)}

    def _get_metadata(self, name):
        generation, content = self.objects[name]
        checksum = base64.b64encode(hashlib.md5(content).digest()).decode()
        return {"name": name, "size": str(len(content)), "generation": str(generation), "md5Hash": checksum}


def _parse_multipart_upload(headers, body):
    boundary = b"--" + headers.get_param("boundary").encode()
    _, metadata_part, content_part, _ = body.split(boundary)
    return json.loads(metadata_part.partition(b"\n\n")[2])["name"], content_part.partition(b"\n\n")[2][:-1]


def _make_error(status):
    return status, {"error": {"code": status, "message": http.HTTPStatus(status).phrase}}


def serve_http(respond):
    """`servers.serving` for a `respond(method, url, headers, body)` that returns a status, a body and maybe headers."""

    def respond_to_handler(handler):
        request_body = handler.rfile.read(int(handler.headers.get("Content-Length", 0)))
        status, body, *headers = respond(handler.command, handler.path, handler.headers, request_body)
        return status, body if isinstance(body, bytes) else json.dumps(body).encode(), dict(*headers)

    return servers.serve_http(respond_to_handler)


@pytest.fixture
def emulator(monkeypatch):
    """Directs gs:// to an empty emulator. A subprocess needs `emulator.environment`."""
    emulator = BucketEmulator()
    with serve_http(emulator.respond) as url:
        # Without these, gcsfs looks for credentials and queries the metadata server.
        emulator.environment = {
            "STORAGE_EMULATOR_HOST": url,
            "NO_GCE_CHECK": "true",
            "GCSFS_NO_TELEMETRY": "1",
            "FSSPEC_GS_TOKEN": "anon",
        }
        for name, value in emulator.environment.items():
            monkeypatch.setenv(name, value)
        monkeypatch.setitem(fsspec.config.conf, "gs", {"token": "anon", "endpoint_url": url})
        yield emulator


@pytest.fixture
def no_gcsfs_backoff(monkeypatch):
    """gcsfs still makes its six attempts, but does not wait between them."""
    monkeypatch.setattr(gcsfs.retry, "asyncio", types.SimpleNamespace(sleep=lambda seconds: asyncio.sleep(0)))

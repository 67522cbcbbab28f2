"""The subset of the Hugging Face hub's API that `snapshot_download` uses, on loopback."""

import hashlib
import re
import urllib.parse

import huggingface_hub.constants

from tests.support.bucket_emulator import Outage

COMMIT = "a" * 40


class HubEmulator:
    """Pass `respond` to `serve_http`. `repositories` maps a name such as `tiny/student` to a local directory."""

    def __init__(self, repositories):
        self.repositories = repositories
        self.outage = Outage()
        self.outage_status = 503

    def respond(self, method, url, headers, body):
        if self.outage.should_fail():
            return self.outage_status, b""
        path = urllib.parse.urlsplit(url).path.removeprefix("/api/models")
        match = re.fullmatch(r"/([^/]+/[^/]+)(?:/(revision|tree|resolve)/[^/]+/?(.*))?", path)
        if not match or match[1] not in self.repositories:
            return 404, b"", {"X-Error-Code": "RepoNotFound"}
        repository, operation, file_name = match.groups()
        files = {file.name: file.read_bytes() for file in self.repositories[repository].iterdir()}
        if operation == "tree":
            return 200, [
                {"type": "file", "path": name, "size": len(content), "oid": _hash_git_blob(content)}
                for name, content in files.items()
            ]
        if operation == "resolve":
            return 200, files[file_name], {"X-Repo-Commit": COMMIT, "ETag": _hash_git_blob(files[file_name])}
        return 200, {"id": repository, "sha": COMMIT}


def redirect_hub_client(monkeypatch, url, cache_directory):
    """huggingface_hub reads its environment variables on import, so this sets the constants."""
    constants = {
        "ENDPOINT": url,
        "HUGGINGFACE_CO_URL_TEMPLATE": url + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(cache_directory),
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        "HF_HUB_DISABLE_TELEMETRY": True,
        "HF_HUB_DOWNLOAD_TIMEOUT": 10,
        "HF_HUB_ETAG_TIMEOUT": 10,
    }
    for name, value in constants.items():
        monkeypatch.setattr(huggingface_hub.constants, name, value)


def _hash_git_blob(content):
    return hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()

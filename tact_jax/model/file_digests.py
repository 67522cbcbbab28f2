"""SHA-256 digests of files, cached on disk so that a model's shards are read once."""

import concurrent.futures
import contextlib
import hashlib
from collections.abc import Sequence
from pathlib import Path

from tact_jax.utils.hashing import hash_json
from tact_jax.utils.storage import get_cache_directory, write_atomically

# Hashing this many bytes takes longer than the resolution of file timestamps, so a later write changes the cache key.
MIN_CACHED_BYTES = 2**24
_DIGEST_LENGTH = 64


def hash_files(files: Sequence[Path]) -> dict[str, str]:
    """Returns each file's digest by its name. Files are read in parallel."""
    with concurrent.futures.ThreadPoolExecutor() as executor:
        return dict(zip((file.name for file in files), executor.map(_hash_file, files), strict=True))


def _hash_file(file: Path) -> str:
    status = file.stat()
    # `cp -p` and rsync restore the modification time, but not the change time.
    key = hash_json([str(file.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns])
    entry = get_cache_directory() / "file_digests" / key
    with contextlib.suppress(OSError):
        if len(digest := entry.read_text()) == _DIGEST_LENGTH:
            return digest
    with file.open("rb") as stream:
        digest = hashlib.file_digest(stream, "sha256").hexdigest()
    if status.st_size >= MIN_CACHED_BYTES:
        with contextlib.suppress(OSError):  # The cache directory may be read-only.
            write_atomically(entry, digest.encode())
    return digest

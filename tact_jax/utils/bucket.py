"""Paths in a Google Cloud Storage bucket, with the methods of `pathlib.Path`."""

import re
from collections.abc import Callable, Iterator
from typing import Any, Self

import tenacity
import upath.extensions

from tact_jax.errors import UserError, is_transient

RETRY_SECONDS = 60.0
_URL = re.compile(r"(gs|gcs|memory)://[\w.-]+(?P<object_name>/.*)?", re.DOTALL)
# fsspec expands `*`, `?` and `[` in listings and deletions, and chains file systems at `::`.
# Cloud Storage's tools read `#` as the start of a generation number.
_REINTERPRETED = re.compile(r"[*?#\[\x00-\x1f\x7f\ud800-\udfff]|::|//|(?<=/)\.\.?(?=/|$)")


class BucketPath(upath.extensions.ProxyUPath):
    """A UPath that raises during an outage, retries its uploads, and reads an object in one request."""

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return self._get_type() == "file"

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return self._get_type() == "directory"

    def read_bytes(self) -> bytes:
        """Uses one request. `open` requests the size and then a range, and so truncates an object that grows."""
        content: bytes = self.fs.cat_file(self.path)
        return content

    def write_bytes(self, data: bytes) -> int:
        call_with_retries(lambda: self.fs.pipe_file(self.path, data))
        return len(data)

    def glob(self, pattern: str, **options: Any) -> Iterator[Self]:
        try:
            yield from super().glob(pattern, **options)
        except FileNotFoundError:
            raise UserError(f"Cannot list {self}: the bucket does not exist.") from None

    def rglob(self, pattern: str, **options: Any) -> Iterator[Self]:
        return self.glob(f"**/{pattern}", **options)

    def _get_type(self) -> str | None:
        """Raises during an outage, where fsspec's `isfile` and `isdir` return False."""
        try:
            return str(self.fs.info(self.path)["type"])
        except FileNotFoundError:
            return None


def parse_bucket_url(url: str) -> BucketPath:
    """Raises UserError for another URL scheme, and for an object name that fsspec would reinterpret."""
    if not (match := _URL.fullmatch(url)):
        raise UserError(f"Cannot use {url}: expected a local path or gs://BUCKET/PATH.")
    if invalid := _REINTERPRETED.search(match["object_name"] or ""):
        raise UserError(f"Cannot use {url}: a path in a bucket cannot contain {invalid[0]!r}. Choose another name.")
    return BucketPath(url, use_listings_cache=False)  # Other machines write there too.


def call_with_retries[T](function: Callable[[], T]) -> T:
    """Retries the idempotent `function` after transient errors, for at least RETRY_SECONDS.

    gcsfs stops retrying after about 35 s. Use this where a failure would discard results that are only in memory.
    """
    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception(is_transient) & tenacity.retry_if_not_exception_type(UserError),
        stop=tenacity.stop_after_delay(RETRY_SECONDS),
        wait=tenacity.wait_fixed(RETRY_SECONDS / 30),
        reraise=True,
    )
    return retrying(function)

"""Loads a local HTML file in headless Chromium, with no network."""

import os
import shutil
import subprocess
import tempfile

import pytest

requires_chromium = pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")
_FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-sync",
    "--disable-background-networking",
    "--disable-component-update",
    "--host-resolver-rules=MAP * ~NOTFOUND",
]
if hasattr(os, "geteuid") and os.geteuid() == 0:
    _FLAGS.append("--no-sandbox")  # Chromium does not start as root without it.


def dump_dom(url):
    """Returns the page's HTML after its script has run."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as profile:
        command = ["chromium", *_FLAGS, f"--user-data-dir={profile}", "--dump-dom", url]
        return subprocess.check_output(command, text=True, timeout=120)

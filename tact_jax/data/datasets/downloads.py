"""The official benchmark files, each downloaded once to the user's cache directory."""

import dataclasses
import hashlib
import os
import tempfile
from pathlib import Path

from tact_jax.errors import UserError, make_user_error
from tact_jax.utils.storage import get_cache_directory

_GITHUB = "raw.githubusercontent.com"
_PROFILES = f"{_GITHUB}/sotopia-lab/sotopia-space/12c13d807a62ce523ff87afefacb307b277b1604/profiles"
_SOTOPIA_PI = "huggingface.co/datasets/cmu-lti/sotopia-pi/resolve/e583406958ff132f6749ca87a2f9aa31ae3c0fa1"
_SDPO = "huggingface.co/datasets/Tongyi-ConvAI/SDPO/resolve/c3242bba289895b0ee13bb3baf2fd37f483cbfe7"
TIMEOUT_SECONDS = 60.0  # For the connection, and between two reads.


@dataclasses.dataclass(frozen=True)
class Download:
    """A published file at a pinned revision, verified by `sha256` or `git_blob` if either is set."""

    address: str  # The URL without its scheme.
    sha256: str | None = None
    git_blob: str | None = None

    @property
    def path(self) -> Path:
        """The file's location in the cache directory."""
        return get_cache_directory() / "data" / self.address.rpartition("/")[2]

    def fetch_file(self) -> Path:
        """Returns the cached file, downloading it if it is missing. A manually saved file is verified and used."""
        if self.path.exists():
            self._verify_hash(self.path, f"{self.path} is not the published file. Delete it, and rerun the command.")
            return self.path
        import pooch

        mirror = os.environ.get("TACT_DATA_MIRROR")
        url = f"{mirror.rstrip('/')}/{self.address}" if mirror else f"https://{self.address}"
        self.path.parent.mkdir(parents=True, exist_ok=True)
        # pooch.retrieve would overwrite a file saved manually, and cannot verify a git blob hash.
        with tempfile.TemporaryDirectory(dir=self.path.parent) as temporary_directory:
            partial_path = Path(temporary_directory) / self.path.name
            try:
                pooch.HTTPDownloader(timeout=TIMEOUT_SECONDS, chunk_size=2**20)(url, partial_path, None)
            except OSError as error:
                message = f"Cannot download {url}: {error}. You can also save it as {self.path}."
                raise make_user_error(message, error) from error
            self._verify_hash(
                partial_path, f"{url} is not the published file: its hash differs. The download was discarded."
            )
            partial_path.replace(self.path)
        return self.path

    def _verify_hash(self, path: Path, error_message: str) -> None:
        if not (self.sha256 or self.git_blob):
            return
        content = path.read_bytes()
        blob = hashlib.sha1(b"blob %d\0" % len(content) + content)
        if self.sha256 != hashlib.sha256(content).hexdigest() and self.git_blob != blob.hexdigest():
            raise UserError(error_message)


FILES = {
    "environments": Download(
        f"{_PROFILES}/environment_profiles.jsonl", "b75de0c5b1b951ebeb66eb223ab3eec996caa890263a0bcd48ce2d9f4ce3e109"
    ),
    "characters": Download(
        f"{_PROFILES}/agent_profiles.jsonl", "1f2f74c07fd9105242c7f2a951d5378f52cd03a6df113f6020edb90d31202f1b"
    ),
    "pairings": Download(
        f"{_PROFILES}/env_agent_combo_storages.jsonl",
        "46d5858322e8c8266c4aabc45e3ca5a6d8f91df0fc6f167b10adb5b1477a4815",
    ),
    "generated": Download(
        f"{_GITHUB}/sotopia-lab/sotopia/882b94be198109b861758331d56ccc4df29ee913/data_gen/redis_json_data.json",
        "e6d4fc9237f9c8c225973528ae86f39d98d610442dfef0167cf2274bd576a3e9",
    ),
    "agentsense": Download(
        f"{_GITHUB}/ljcleo/agent_sense/2e12d8c50a5ea3326fe1356fde75b832883433a4/SENSE/data/final_data.jsonl",
        git_blob="0bf36a3aadc15bffa686f93feae44ce1d6497c26",
    ),
    # Pinned by revision alone. A run records the hash of what it read.
    "pi_episodes": Download(f"{_SOTOPIA_PI}/sotopia_pi_episodes.jsonl"),
    "sdpo_sft": Download(f"{_SDPO}/sft_data.json"),
    "sdpo_preferences": Download(f"{_SDPO}/preference_data_auto.json"),
}

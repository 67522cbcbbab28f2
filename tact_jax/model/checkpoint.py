"""Finds a Hugging Face checkpoint and reads its safetensors directly into sharded arrays."""

import dataclasses
import functools
import hashlib
import re
from pathlib import Path

import huggingface_hub
import huggingface_hub.utils
import jax
import jax.numpy as jnp
import numpy as np
import safetensors
from jax.sharding import Mesh
from jaxtyping import Array

from tact_jax.errors import RetryableError, UserError, is_transient
from tact_jax.model.config import ModelConfig, read_json_object
from tact_jax.model.file_digests import hash_files
from tact_jax.model.weights import Model, build_model, get_checkpoint_specs
from tact_jax.utils.hashing import hash_json

_METADATA_PATTERNS = ["*.json", "*.jinja", "merges.txt", "tokenizer.model"]
_TEXT_PREFIX = re.compile(r"^model\.(language_model\.)?")
_WEIGHTS_FILE = "model.safetensors"
_LM_HEAD = "lm_head.weight"
_COMMIT_LENGTH = 40
_ROWS_PER_COMPARISON = 8192
WEIGHTS_INDEX = "model.safetensors.index.json"
GENERATION_CONFIG = "generation_config.json"
TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "vocab.json",
    "merges.txt",
    "added_tokens.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
)
FLOAT_SIZES = {"F32": 4, "BF16": 2, "F16": 2}  # In bytes, by safetensors dtype.


@dataclasses.dataclass(frozen=True)
class StoredTensor:
    """A tensor's entry in the header of a safetensors file."""

    file: Path
    key: str
    shape: tuple[int, ...]
    dtype: str


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """A model's files, in a local directory or in the hub's cache. Weights are downloaded on first use."""

    name: str
    directory: Path
    hub_commit: str | None

    @classmethod
    def from_name(cls, name: str) -> "Checkpoint":
        """Resolves a directory, a hub name, or a hub name followed by `@revision`. Downloads no weights."""
        if Path(name).expanduser().is_dir():
            return cls(name, Path(name).expanduser(), None)
        repository, _, revision = name.partition("@")
        directory = _download_metadata(repository, revision or None)
        return cls(repository, directory, directory.name)

    @property
    def location(self) -> str:
        """A name that `from_name` resolves to the same files, from any working directory."""
        return f"{self.name}@{self.hub_commit}" if self.hub_commit else str(self.directory.absolute())

    @property
    def short_name(self) -> str:
        return self.name.rpartition("/")[2] if self.hub_commit else self.directory.absolute().name

    def get_weight_files(self) -> list[Path]:
        """Downloads any missing file. As in transformers, model.safetensors takes precedence over a shard index."""
        index = self.directory / WEIGHTS_INDEX
        if (self.directory / _WEIGHTS_FILE).exists() or not index.exists():
            return self.fetch_files([_WEIGHTS_FILE])
        weight_map = read_json_object(index).get("weight_map")
        if not (isinstance(weight_map, dict) and weight_map and all(map(_is_file_name, weight_map.values()))):
            raise UserError(f"{index} is damaged: its weight_map must give a file name for each tensor.")
        shards = sorted(set(weight_map.values()))
        if self.hub_commit and not all((self.directory / shard).exists() for shard in shards):
            _download_snapshot(
                self.name, self.hub_commit, [_WEIGHTS_FILE]
            )  # Downloads nothing if the repository lacks it.
        return self.fetch_files([_WEIGHTS_FILE] if (self.directory / _WEIGHTS_FILE).exists() else shards)

    def fetch_files(self, names: list[str]) -> list[Path]:
        """Returns the paths of `names`, after downloading any that is missing. Raises UserError if one is absent."""
        files = [self.directory / name for name in names]
        if self.hub_commit and not all(file.exists() for file in files):
            _download_snapshot(self.name, self.hub_commit, [file.name for file in files])
        for file in files:
            if not file.exists():
                raise UserError(f"Model {self.name!r} has no {file.name}. Only safetensors weights can be loaded.")
        return files

    def get_revision(self) -> str:
        """Returns the hub's commit or, for a directory, the digest of its files."""
        return self.hub_commit or self.compute_digest()

    def compute_digest(self) -> str:
        """Hashes the weights, the config, the tokenizer, the chat template and the EOS token ids."""
        metadata_files = [self.directory / name for name in ("config.json", *TOKENIZER_FILES)]
        digests = hash_files([*filter(Path.is_file, metadata_files), *self.get_weight_files()])
        return hash_json([digests, read_json_object(self.directory / GENERATION_CONFIG).get("eos_token_id")])

    def compute_version_1_revision(self) -> str:
        """The revision in format version 1: for a directory, a hash of its config and 256 samples of each shard."""
        if self.hub_commit:
            return self.hub_commit
        digest = hashlib.sha256((self.directory / "config.json").read_bytes())
        for file in self.get_weight_files():
            size = file.stat().st_size
            with file.open("rb") as stream:
                for sample in range(256):
                    stream.seek(size * sample // 256)
                    digest.update(stream.read(65536))
        return digest.hexdigest()

    def has_revision(self, revision: str) -> bool:
        """Whether a stored revision, of any format version, identifies these files."""
        if len(revision) == _COMMIT_LENGTH:
            return revision == self.hub_commit
        return revision == self.compute_digest() or revision == self.compute_version_1_revision()

    def load_model(self, config: ModelConfig, mesh: Mesh, dtype: jnp.dtype, int8: bool = False) -> Model:
        """Loads the weights onto `mesh`. Each host reads only the shards of its local devices."""
        config = self.resolve_tied_embeddings(config)
        locations = self.locate_tensors(config)

        def read_array(name: str, rows: range, struct: jax.ShapeDtypeStruct) -> Array:
            def read_shard(index: tuple[slice, ...] | None) -> np.ndarray:
                assert index is not None
                shard_rows = rows[index[0]]
                shard = _read_slice(*locations[name], (slice(shard_rows.start, shard_rows.stop), *index[1:]))
                return np.asarray(shard, dtype=struct.dtype)

            # Without blocking, host copies would accumulate in memory while their transfers are queued.
            return jax.make_array_from_callback(struct.shape, struct.sharding, read_shard).block_until_ready()

        return build_model(config, mesh, dtype, read_array, int8)

    def resolve_tied_embeddings(self, config: ModelConfig) -> ModelConfig:
        """As in transformers, a stored lm_head that differs from the embeddings overrides tie_word_embeddings."""
        if not config.tie_word_embeddings or _LM_HEAD not in self.read_headers():
            return config
        untied = dataclasses.replace(config, tie_word_embeddings=False)
        locations = self.locate_tensors(untied)
        for start in range(0, config.vocab_size, _ROWS_PER_COMPARISON):
            rows = (slice(start, min(start + _ROWS_PER_COMPARISON, config.vocab_size)),)
            lm_head, embeddings = (_read_slice(*locations[name], rows) for name in (_LM_HEAD, "embed_tokens.weight"))
            if not np.array_equal(lm_head, embeddings):
                return untied
        return config

    def read_headers(self) -> dict[str, StoredTensor]:
        """Returns every stored tensor, by its name without the text model's prefix."""
        headers: dict[str, StoredTensor] = {}
        for file in self.get_weight_files():
            try:
                with safetensors.safe_open(file, "numpy") as tensors:
                    slices = {key: tensors.get_slice(key) for key in tensors.keys()}  # noqa: SIM118
                    stored = [
                        StoredTensor(file, key, tuple(part.get_shape()), part.get_dtype())
                        for key, part in slices.items()
                    ]
            except safetensors.SafetensorError as error:
                raise UserError(f"{file} is damaged or truncated ({error}). Download it again.") from error
            for tensor in stored:
                name = _TEXT_PREFIX.sub("", tensor.key)
                if name in headers:
                    raise UserError(f"Model {self.name!r} stores {name} twice: in {headers[name].file} and {file}.")
                headers[name] = tensor
        return headers

    def locate_tensors(self, config: ModelConfig) -> dict[str, tuple[Path, str]]:
        """Returns each tensor's file and key. Raises UserError if one is missing, or has the wrong shape or dtype."""
        specs = get_checkpoint_specs(config)
        headers = self.read_headers()
        if missing := [name for name in specs if name not in headers]:
            raise UserError(f"Model {self.name!r} lacks {len(missing)} tensors, such as {missing[0]}.")
        for name, spec in specs.items():
            stored = headers[name]
            if stored.shape != spec.shape or stored.dtype not in FLOAT_SIZES:
                raise UserError(
                    f"{stored.file}: {stored.key} is {stored.dtype} {list(stored.shape)}, "
                    f"but config.json requires floats of shape {list(spec.shape)}."
                )
        return {name: (headers[name].file, headers[name].key) for name in specs}


def _read_slice(file: Path, key: str, index: tuple[slice, ...]) -> np.ndarray:
    # Reopening the file for each read unmaps its pages, which would otherwise accumulate in resident memory.
    with safetensors.safe_open(file, "numpy") as tensors:
        return np.asarray(tensors.get_slice(key)[index])


def _is_file_name(name: object) -> bool:
    return isinstance(name, str) and name == Path(name).name


@functools.cache
def _download_metadata(repository: str, revision: str | None) -> Path:
    """Cached, so that a name resolves to one commit for the lifetime of the process."""
    with huggingface_hub.utils.disable_progress_bars():
        return _download_snapshot(repository, revision, _METADATA_PATTERNS)


def _download_snapshot(repository: str, revision: str | None, patterns: list[str]) -> Path:
    try:
        return Path(huggingface_hub.snapshot_download(repository, revision=revision, allow_patterns=patterns))
    except Exception as error:  # httpx2 and hf_xet raise neither OSError nor ValueError.
        cause = str(error).strip().partition("\n")[0]
        if is_transient(error):
            raise RetryableError(
                f"Model {repository!r} is not a directory, and the hub is unavailable: {cause}"
            ) from error
        raise UserError(
            f"Model {repository!r} is not a directory, and the hub did not serve it. Check the name; "
            f"a gated model needs `hf auth login`. The cause: {cause}"
        ) from error

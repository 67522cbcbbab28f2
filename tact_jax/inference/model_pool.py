"""Loads each set of weights once, and builds and reuses the engines that serve them."""

import contextlib
import functools
import os
from collections.abc import Iterator, Mapping

import jax.numpy as jnp
from jax.sharding import Mesh

from tact_jax.engine.engine import Engine
from tact_jax.engine.grammar import Grammar
from tact_jax.engine.pretrained import PretrainedModel
from tact_jax.engine.settings import EngineConfig, estimate_prompt_tokens, get_dialogues_in_flight
from tact_jax.engine.tokenizer import ChatTokenizer
from tact_jax.errors import UserError
from tact_jax.inference.endpoint import Endpoint
from tact_jax.inference.hardware import Hardware
from tact_jax.inference.local_model import LocalModel
from tact_jax.inference.model_spec import ModelSpec
from tact_jax.inference.remote_model import RemoteModel
from tact_jax.inference.request_executor import RequestExecutor
from tact_jax.language_model import LanguageModel
from tact_jax.model import lora
from tact_jax.model.sharding import is_cpu_mesh
from tact_jax.model.weights import Model, get_default_dtype
from tact_jax.runs.agents import AgentCheckpoint
from tact_jax.utils import event_loop
from tact_jax.utils.hashing import hash_json
from tact_jax.utils.memory import release_free_memory

# Engines that `acquire_model` builds return hidden states for calls with this purpose.
DIVERGENCE_PURPOSE = "divergence"
# Their caches start with room for this many tokens, since 40,960 of a 3B model's take 6 GB in float32.
_INITIAL_CONTEXT = 8192


class ModelPool:
    """Owns the weights and engines of a process. No other code builds an Engine.

    An engine serves one adapter at a time. `acquire_model` assigns it until `release_all`. Then it can serve another
    adapter on the same base weights.
    """

    def __init__(self, hardware: Hardware = Hardware()) -> None:
        self.hardware = hardware
        self._weights: dict[tuple[str, bool], Model] = {}  # By revision and int8.
        self._grammars: dict[ChatTokenizer, Grammar] = {}
        self._base_weights: dict[LocalModel, Model] = {}  # Every engine, in order of creation.
        self._acquired: dict[str, LocalModel] = {}  # By the hash of the checkpoint's identity.

    @functools.cached_property
    def mesh(self) -> Mesh:
        """Built on first use, so that a pool of endpoints works while another process holds the accelerators."""
        return self.hardware.mesh.build_mesh()

    @functools.cached_property
    def dtype(self) -> jnp.dtype:
        return jnp.dtype(self.hardware.dtype or get_default_dtype(self.mesh))

    def load_weights(self, files: PretrainedModel, int8: bool = False) -> Model:
        """Returns the base weights on the mesh. Checkpoints with equal revisions share one copy."""
        key = (files.checkpoint.get_revision(), int8)
        if key not in self._weights:
            if is_cpu_mesh(self.mesh):
                _require_host_memory(files, 1 if int8 else self.dtype.itemsize)
            self._weights[key] = files.checkpoint.load_model(files.config, self.mesh, self.dtype, int8)
        return self._weights[key]

    def get_grammar(self, tokenizer: ChatTokenizer) -> Grammar:
        """Returns one table for each tokenizer, so that sampler, teacher and loss normalize over the same tokens."""
        if tokenizer not in self._grammars:
            self._grammars[tokenizer] = Grammar(tokenizer.vocabulary.values(), tokenizer)
        return self._grammars[tokenizer]

    def create_local_model(
        self,
        weights: Model,
        tokenizer: ChatTokenizer,
        *,
        engine_config: EngineConfig | None = None,
        reserved_context: int | None = None,
        keep_hidden: tuple[str, ...] = (),
        score_temperatures: Mapping[str, float] | None = None,
    ) -> LocalModel:
        """Builds an engine for `weights`, by default with `hardware.engine`. Engine and LocalModel take the rest.

        If `weights` came from `load_weights`, `acquire_model` reuses this engine. A caller that keeps the model must
        then apply its own adapter again after `release_all`.
        """
        engine_config = engine_config or self.hardware.engine
        engine = Engine(
            weights, engine_config, self.hardware.max_context, self.get_grammar(tokenizer), reserved_context
        )
        model = LocalModel(engine, tokenizer, keep_hidden, score_temperatures)
        self._base_weights[model] = weights
        return model

    def acquire_model(self, spec: ModelSpec, executor: RequestExecutor | None = None) -> LanguageModel:
        """Returns the model for `spec`. An Endpoint requires `executor`."""
        if not isinstance(spec, Endpoint):
            return self.acquire_local(spec)
        if executor is None:
            raise ValueError(f"The endpoint {spec.model} requires an executor.")
        return RemoteModel(spec, executor)

    def acquire_local(self, spec: AgentCheckpoint) -> LocalModel:
        """Returns a model with the adapter of `spec`. Equal checkpoints share one until `release_all`."""
        key = hash_json(spec.identity)
        if key not in self._acquired:
            base = self._get_base_weights(spec.base)
            model = self._find_idle_model(base) or self.create_local_model(
                base, spec.base.tokenizer, keep_hidden=(DIVERGENCE_PURPOSE,), reserved_context=_INITIAL_CONTEXT
            )
            model.update_weights(base, 0)  # Frees the previous adapter's arrays before the next are allocated.
            if spec.settings:
                adapted = lora.apply_adapter(base, spec.settings, spec.put_adapter_on_devices(self.mesh))
                model.update_weights(adapted, spec.step or 0)
            self._acquired[key] = model
        return self._acquired[key]

    def _get_base_weights(self, files: PretrainedModel) -> Model:
        """Uses int8 weights if only those are loaded: a second copy of a quantized teacher would not fit."""
        revision = files.checkpoint.get_revision()
        has_only_int8 = (revision, True) in self._weights and (revision, False) not in self._weights
        return self.load_weights(files, int8=has_only_int8)

    def _find_idle_model(self, base: Model) -> LocalModel | None:
        for model, weights in self._base_weights.items():
            if weights is base and model not in self._acquired.values():
                return model
        return None

    def get_backends(
        self, executor: RequestExecutor | None = None
    ) -> list[event_loop.Backend | event_loop.PipelinedBackend]:
        """Returns the acquired engines and `executor`, for `event_loop.run`."""
        engines = [model.engine for model in self._acquired.values()]
        return [*engines, executor] if executor else [*engines]

    def get_max_concurrency(self, turn_count: int) -> int:
        """Returns how many dialogues of `turn_count` turns to run at once on the acquired engines."""
        engines = [model.engine for model in self._acquired.values()]
        if not engines:
            return 1
        configured = get_dialogues_in_flight(self.mesh, self.hardware.dialogues_in_flight)
        if self.hardware.dialogues_in_flight:
            return configured
        # A dialogue has one request at a time, so only the cache limits the concurrency.
        seats_per_engine = 2 if len(engines) == 1 else 1
        prompt_tokens = estimate_prompt_tokens(turn_count)
        return max(configured, min(engine.get_max_concurrency(seats_per_engine, prompt_tokens) for engine in engines))

    def release_all(self) -> None:
        """Restores the base weights of every acquired engine, and makes it available to `acquire_model`."""
        for model in self._acquired.values():
            if not model.engine.has_unfinished_requests:  # Otherwise an exception has interrupted it.
                model.update_weights(self._base_weights[model], 0)
        self._acquired.clear()

    @contextlib.contextmanager
    def unload_on_exit(self) -> Iterator[None]:
        """On exit, releases every engine, and frees the weights and engines that were created inside the block."""
        weights = dict(self._weights)
        grammars = dict(self._grammars)
        base_weights = dict(self._base_weights)
        try:
            yield
        finally:
            self.release_all()
            self._weights = weights
            self._grammars = grammars
            self._base_weights = base_weights
            release_free_memory()


def _require_host_memory(files: PretrainedModel, bytes_per_parameter: int) -> None:
    """Raises UserError before the download, since the operating system would kill the process with no message."""
    required_bytes = files.parameter_count * bytes_per_parameter
    total_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if required_bytes > total_bytes:
        raise UserError(
            f"The weights of {files.checkpoint.name} need {required_bytes / 1e9:.1f} GB, and this machine has "
            f"{total_bytes / 1e9:.1f} GB of memory. Name a smaller model or an endpoint (for a judge, with --judge)."
        )

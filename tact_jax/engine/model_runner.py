"""Dispatches one model's steps to the devices."""

import concurrent.futures
import dataclasses
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float, Int

from tact_jax.engine import batching, cache_arrays, step_functions
from tact_jax.engine.grammar import Grammar
from tact_jax.engine.sampler import SamplerOutput, SamplingMetadata
from tact_jax.engine.scheduler import ScheduledSpan
from tact_jax.engine.settings import Buckets, StepShape
from tact_jax.model import decoder
from tact_jax.model.layout import BLOCK_SIZE, PagedAttentionMetadata
from tact_jax.model.sharding import DATA, block_on_multi_device_cpu, gather_to_host, join_replicas
from tact_jax.model.weights import Model

Predictions = list[list[batching.Prediction]]  # One list for each data replica.


@dataclasses.dataclass(frozen=True)
class HeadOutput:
    """The device arrays from one call of the head. Each replica's first rows belong to its `predictions`."""

    predictions: Predictions
    sampler_output: SamplerOutput
    hidden: decoder.Hidden | None  # Only if a request sets `keep_hidden`.


class ModelRunner:
    """Owns the cache's arrays and runs steps on them. Each `spans` argument has one list for each data replica."""

    def __init__(self, model: Model, cache_size: cache_arrays.CacheSize, buckets: Buckets, grammar: Grammar) -> None:
        self.model = model
        self.caches = cache_arrays.allocate_caches(model, cache_size)
        self._buckets = buckets
        self._grammar = grammar

    def reallocate_caches(self, cache_size: cache_arrays.CacheSize) -> None:
        """Replaces the cache's arrays with zeros of `cache_size`."""
        self.caches.clear()  # Frees the old arrays first.
        self.caches = cache_arrays.allocate_caches(self.model, cache_size)

    def run_prefill(self, spans: list[list[ScheduledSpan]], shape: StepShape) -> tuple[list[HeadOutput], Array]:
        """Dispatches a prefill step. Returns the head's outputs and the final hidden states."""
        hidden = self._run_layers(*self._prepare_inputs(spans, shape))
        predictions = [batching.list_predictions(replica_spans) for replica_spans in spans]
        outputs = []
        for group, row_count in self.group_predictions(predictions):
            output, _ = self._run_head(hidden, group, *self._prepare_head_inputs(group, row_count))
            outputs.append(output)
        return outputs, hidden

    def group_predictions(self, predictions: Predictions) -> list[tuple[Predictions, int]]:
        """Splits a prefill step's predictions into calls of the head, each with its padded row count."""
        max_rows = self._buckets.row_counts[-1]
        starts = range(0, max(map(len, predictions)), max_rows)
        groups = [[replica[start : start + max_rows] for replica in predictions] for start in starts]
        return [(group, self._buckets.get_row_bucket(max(map(len, group)))) for group in groups]

    def run_decode(self, spans: list[list[ScheduledSpan]], shape: StepShape, step_count: int) -> list[HeadOutput]:
        """Dispatches `step_count` decode steps. Each one reads the previous step's tokens on the device."""
        mesh = self.model.mesh
        tokens, metadata = self._prepare_inputs(spans, shape)
        limits = join_replicas(mesh, [batching.list_position_limits(replica, shape.token_count) for replica in spans])
        predictions = [batching.list_predictions(replica_spans) for replica_spans in spans]
        logits_indices, sampling_metadata = self._prepare_head_inputs(predictions, shape.token_count)
        outputs: list[HeadOutput] = []
        for _ in range(step_count):
            if outputs:
                tokens = outputs[-1].sampler_output.tokens
                positions, slot_mapping = step_functions.advance_positions(
                    mesh, metadata.positions, metadata.block_table, limits
                )
                metadata = dataclasses.replace(metadata, positions=positions, slot_mapping=slot_mapping)
            hidden = self._run_layers(tokens, metadata)
            output, sampling_metadata = self._run_head(hidden, predictions, logits_indices, sampling_metadata)
            outputs.append(output)
        return outputs

    def fetch_outputs(
        self, outputs: list[HeadOutput]
    ) -> list[tuple[SamplerOutput, Float[np.ndarray, "rows hidden"] | None]]:
        """Waits for `outputs`, and returns their sampler outputs and hidden states as host arrays."""
        return list(gather_to_host([(output.sampler_output, output.hidden) for output in outputs]))

    def wait_until_ready(self, hidden: decoder.Hidden | None) -> None:
        """Waits for the prefill step that returned `hidden`, which may have no head outputs to wait for."""
        jax.block_until_ready(hidden)

    def lower_programs(self, max_positions: int = 1, with_truncation: bool = False) -> Iterator[jax.stages.Lowered]:
        """Yields the layer groups and the head for each bucket, and compiles the small programs by running them.

        They cover sequences of up to `max_positions` tokens, and top-k and top-p only if `with_truncation` is set.
        """
        buckets = self._buckets
        for table_width in sorted(set(map(buckets.get_table_width, range(1, max_positions + 1, BLOCK_SIZE)))):
            position_count = table_width * BLOCK_SIZE
            for token_count in buckets.token_counts:
                yield from self._lower_step(buckets.make_prefill_shape(token_count, position_count), with_truncation)
            for row_count in buckets.row_counts:
                yield from self._lower_step(buckets.make_decode_shape(row_count, position_count), with_truncation)

    def _lower_step(self, shape: StepShape, with_truncation: bool) -> Iterator[jax.stages.Lowered]:
        model = self.model
        weights = model.weights
        empty_replicas: list[list[Any]] = [[] for _ in range(model.mesh.shape[DATA])]
        tokens, metadata = self._prepare_inputs(empty_replicas, shape)
        hidden, rotary = decoder.embed_tokens(model.config, model.mesh, weights.embedding, tokens, metadata.positions)
        index_by_structure = {jax.tree.structure(layers): index for index, layers in enumerate(weights.layer_groups)}
        run_layer_group = step_functions.get_layer_group_program(model.profile)
        for index in index_by_structure.values():
            arguments = (weights.layer_groups[index], hidden, rotary, metadata, self.caches[index])
            yield run_layer_group.lower(model.config, model.mesh, model.profile, *arguments)
        row_count = min(shape.token_count, self._buckets.row_counts[-1])
        logits_indices, sampling_metadata = self._prepare_head_inputs(empty_replicas, row_count)
        hidden = decoder.gather_hidden_states(model.mesh, hidden, logits_indices)
        if shape.chunk_size == 1:
            params = self._get_head_params()
            step_functions.advance_positions(model.mesh, metadata.positions, metadata.block_table, metadata.positions)
            head_arguments = (params, hidden, sampling_metadata)
            yield step_functions.run_head.lower(model.config, model.mesh, False, *head_arguments)
            if with_truncation:
                yield step_functions.run_head.lower(model.config, model.mesh, True, *head_arguments)

    def _prepare_inputs(
        self, spans: list[list[ScheduledSpan]], shape: StepShape
    ) -> tuple[Int[Array, " tokens"], PagedAttentionMetadata]:
        return join_replicas(self.model.mesh, [batching.prepare_inputs(replica, shape) for replica in spans])

    def _prepare_head_inputs(
        self, predictions: Predictions, row_count: int
    ) -> tuple[Int[Array, " rows"], SamplingMetadata]:
        max_rows = self._buckets.row_counts[-1]
        inputs = [batching.prepare_head_inputs(replica, row_count, max_rows) for replica in predictions]
        return join_replicas(self.model.mesh, inputs)

    def _get_head_params(self) -> step_functions.HeadParams:
        return self.model.weights.lm_head_params, self._grammar.get_device_table(self.model.mesh)

    def _run_layers(self, tokens: Int[Array, " tokens"], metadata: PagedAttentionMetadata) -> decoder.Hidden:
        model = self.model
        run_layer_group = step_functions.get_layer_group_program(model.profile)
        embedding = model.weights.embedding
        hidden, rotary = decoder.embed_tokens(model.config, model.mesh, embedding, tokens, metadata.positions)
        for index, layers in enumerate(model.weights.layer_groups):
            hidden, self.caches[index] = run_layer_group(
                model.config, model.mesh, model.profile, layers, hidden, rotary, metadata, self.caches[index]
            )
            block_on_multi_device_cpu(model.mesh, hidden)
        return hidden

    def _run_head(
        self,
        hidden: decoder.Hidden,
        predictions: Predictions,
        logits_indices: Int[Array, " rows"],
        metadata: SamplingMetadata,
    ) -> tuple[HeadOutput, SamplingMetadata]:
        mesh = self.model.mesh
        requests = [prediction.request_state.request for replica in predictions for prediction in replica]
        truncate = any(request.sampling.is_truncated for request in requests)
        params = self._get_head_params()
        hidden = decoder.gather_hidden_states(mesh, hidden, logits_indices)
        output, next_metadata = step_functions.run_head(self.model.config, mesh, truncate, params, hidden, metadata)
        block_on_multi_device_cpu(mesh, output)
        keep_hidden = any(request.keep_hidden for request in requests)
        return HeadOutput(predictions, output, hidden if keep_hidden else None), next_metadata


def compile_in_parallel(programs: Iterable[jax.stages.Lowered], meanwhile: Callable[[], None] = lambda: None) -> None:
    """Compiles `programs` on other threads, while this thread consumes the iterable and then calls `meanwhile`.

    Only this thread dispatches to the devices, so every host issues the same calls in the same order.
    """
    with concurrent.futures.ThreadPoolExecutor() as executor:
        futures = [executor.submit(program.compile) for program in programs]
        meanwhile()
        for future in futures:
            future.result()

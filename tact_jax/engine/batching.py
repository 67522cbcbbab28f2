"""Converts one replica's scheduled spans to the host arrays that the compiled programs read."""

import itertools
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from tact_jax.engine.automaton import FREE_TEXT
from tact_jax.engine.request import RequestState
from tact_jax.engine.sampler import SamplingMetadata, SamplingRow
from tact_jax.engine.scheduler import ScheduledSpan
from tact_jax.engine.settings import StepShape
from tact_jax.model.convolution import index_windows
from tact_jax.model.layout import BLOCK_SIZE, NULL_BLOCK, ChunkMetadata, ChunkRange, PagedAttentionMetadata

_PADDING_ROW = SamplingRow(
    target=0, grammar_state=FREE_TEXT, seed=0, output_index=0, temperature=1.0, top_p=1.0, top_k=1
)
_SAMPLING_DTYPES = (np.int32, np.int32, np.int32, np.int32, np.float32, np.float32, np.int32)
_NULL_SLOT = NULL_BLOCK * BLOCK_SIZE


class Prediction(NamedTuple):
    """An input token whose logits are needed."""

    logits_index: int  # In the step's flat token array.
    request_state: RequestState
    position: int


def prepare_inputs(
    spans: list[ScheduledSpan], shape: StepShape
) -> tuple[Int[np.ndarray, " tokens"], PagedAttentionMetadata]:
    """Returns the flat token ids and their attention metadata, padded to `shape`."""
    tokens = np.zeros(shape.token_count, np.int32)
    positions = np.zeros(shape.token_count, np.int32)
    slot_mapping = np.full(shape.token_count, _NULL_SLOT, np.int32)
    block_table = np.full((shape.chunk_count, shape.table_width), NULL_BLOCK, np.int32)
    chunk_ranges: list[ChunkRange] = []
    offset = 0
    # Without recurrent state, a request's consecutive nodes share chunks: the last node's block table covers them all.
    for _, span_group in itertools.groupby(spans, lambda span: (span.request_state, span.state_out)):
        group_offset = offset
        for span in span_group:
            token_slice = slice(offset, offset + span.end - span.start)
            tokens[token_slice] = span.request_state.all_token_ids[span.start : span.end]
            positions[token_slice] = np.arange(span.start, span.end)
            slot_mapping[token_slice] = span.node.get_slot_mapping(positions[token_slice])
            offset = token_slice.stop
        blocks = span.node.block_table[: shape.table_width]
        for chunk_start in range(group_offset, offset, shape.chunk_size):
            block_table[len(chunk_ranges), : len(blocks)] = blocks
            state_in = span.state_in if chunk_start == group_offset else span.state_out
            chunk_ranges.append((chunk_start, min(chunk_start + shape.chunk_size, offset), state_in, span.state_out))

    slot_copies = [copy for span in spans for copy in span.slot_copies]
    slot_copies += [(_NULL_SLOT, _NULL_SLOT)] * (shape.copy_count - len(slot_copies))
    copy_sources, copy_targets = np.array(slot_copies, np.int32).reshape(-1, 2).T
    return tokens, PagedAttentionMetadata(
        positions=positions,
        slot_mapping=slot_mapping,
        copy_sources=copy_sources,
        copy_targets=copy_targets,
        chunks=ChunkMetadata.from_ranges(
            chunk_ranges, capacity=shape.chunk_count, size=shape.chunk_size, token_count=shape.token_count
        ),
        block_table=block_table,
        **index_windows(
            chunk_ranges, chunk_count=shape.chunk_count, token_count=shape.token_count, length=shape.window_length
        ),
    )


def list_position_limits(spans: list[ScheduledSpan], row_count: int) -> Int[np.ndarray, " rows"]:
    """Returns the position at which each decode row's allocation ends, and 0 for padding rows."""
    return np.array([span.node.end for span in spans] + [0] * (row_count - len(spans)), np.int32)


def list_predictions(spans: list[ScheduledSpan]) -> list[Prediction]:
    """Returns the inputs that precede an output token without a score, in order."""
    predictions = []
    offset = 0
    for span in spans:
        state = span.request_state
        for position in range(max(span.start, state.next_prediction_position), span.end):
            predictions.append(Prediction(offset + position - span.start, state, position))
        offset += span.end - span.start
    return predictions


def prepare_head_inputs(
    predictions: list[Prediction], row_count: int, max_rows: int
) -> tuple[Int[np.ndarray, " max_rows"], SamplingMetadata]:
    """Returns the logits indices, padded to `max_rows`, and the sampler's metadata, padded to `row_count`."""
    logits_indices = np.zeros(max_rows, np.int32)
    logits_indices[: len(predictions)] = [prediction.logits_index for prediction in predictions]
    rows = [prediction.request_state.make_sampling_row(prediction.position) for prediction in predictions]
    rows += [_PADDING_ROW] * (row_count - len(rows))
    columns = zip(*rows, strict=True)
    arrays = [np.array(column, dtype) for column, dtype in zip(columns, _SAMPLING_DTYPES, strict=True)]
    return logits_indices, SamplingMetadata(*arrays)

"""Computes ranks and top log-probabilities from final hidden states, for the few requests that ask for them."""

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from tact_jax.model.config import ModelConfig
from tact_jax.model.decoder import Hidden, compute_logits
from tact_jax.model.sharding import gather_to_host, get_replicated_sharding, put_on_devices
from tact_jax.model.weights import LMHeadParams, Model

MAX_TOP_LOGPROBS = 20
_ROWS_PER_CALL = 16


class TopLogprobs(NamedTuple):
    """A token's rank, counted from 1, and the most probable tokens at its position, in descending order."""

    rank: int
    token_ids: list[int]
    logprobs: list[float]


def compute_top_logprobs(
    model: Model, hidden: Sequence[Float[np.ndarray, " hidden"]], tokens: Sequence[int]
) -> Iterator[TopLogprobs]:
    """Yields one result for each token, given the hidden state that predicts it. It compiles one shape."""
    for start in range(0, len(tokens), _ROWS_PER_CALL):
        row_count = min(_ROWS_PER_CALL, len(tokens) - start)
        padded_hidden = np.zeros((_ROWS_PER_CALL, model.config.hidden_size), model.dtype)
        padded_hidden[:row_count] = hidden[start : start + row_count]
        padded_tokens = np.zeros(_ROWS_PER_CALL, np.int32)
        padded_tokens[:row_count] = tokens[start : start + row_count]
        sharding = get_replicated_sharding(model.mesh)
        inputs = (put_on_devices(padded_hidden, sharding), put_on_devices(padded_tokens, sharding))
        columns = gather_to_host(_rank_tokens(model.config, model.weights.lm_head_params, *inputs))
        for row in zip(*(column[:row_count].tolist() for column in columns), strict=True):
            yield TopLogprobs(*row)


@functools.partial(jax.jit, static_argnums=0)
def _rank_tokens(
    config: ModelConfig, params: LMHeadParams, hidden: Hidden, tokens: Int[Array, " rows"]
) -> tuple[Int[Array, " rows"], Int[Array, "rows top"], Float[Array, "rows top"]]:
    logprobs = jax.nn.log_softmax(compute_logits(config, params, hidden))
    ranks = (logprobs > jnp.take_along_axis(logprobs, tokens[:, None], axis=1)).sum(axis=1) + 1
    top_logprobs, top_token_ids = jax.lax.top_k(logprobs, MAX_TOP_LOGPROBS)
    return ranks, top_token_ids, top_logprobs

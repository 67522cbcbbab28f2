"""Replaces the TPU kernels, which cannot run on a CPU, with their authors' reference implementations."""

import types

import jax
import numpy as np
import scipy.special
from jax.experimental.pallas.ops.tpu.ragged_paged_attention import kernel as ragged_attention

from tact_jax.model.kernels import check, tpu


def run_reference_attention(queries, *arrays, sm_scale, sliding_window, **block_sizes):
    """JAX's reference implementation needs concrete lengths, so its code runs on NumPy, in a callback."""
    numpy_names = vars(np) | {"einsum": lambda *operands, **_: np.einsum(*operands)}
    lax = types.SimpleNamespace(broadcasted_iota=lambda dtype, shape, axis: np.indices(shape, dtype)[axis])
    modules = {"jnp": types.SimpleNamespace(**numpy_names), "jax": types.SimpleNamespace(lax=lax, nn=scipy.special)}
    original = ragged_attention.ref_ragged_paged_attention
    reference = types.FunctionType(
        original.__code__, vars(ragged_attention) | modules, kwdefaults=original.__kwdefaults__
    )

    def run_on_host(*arguments):
        queries, *arrays = map(np.asarray, arguments)
        outputs = reference(queries, *arrays, sm_scale=sm_scale, sliding_window=sliding_window)
        return np.concatenate([outputs, np.full_like(queries[len(outputs) :], np.nan)])

    return jax.pure_callback(run_on_host, jax.ShapeDtypeStruct(queries.shape, queries.dtype), queries, *arrays)


def run_reference_delta_rule(*, conv_state, recurrent_state, read_state_indices, **arguments):
    """tokamax's reference implementation reads the slots that it writes, so the sources are copied there first."""
    from tokamax._src.ops.causal_conv1d_gated_delta_rule.api import IMPLEMENTATIONS

    conv_state, recurrent_state = (
        pool.at[arguments["state_indices"]].set(pool[read_state_indices]) for pool in (conv_state, recurrent_state)
    )
    return IMPLEMENTATIONS["xla"](conv_state=conv_state, recurrent_state=recurrent_state, **arguments)


def install_reference_kernels(monkeypatch):
    """Makes engines use the reference implementations, which accept tiny models in any dtype."""
    monkeypatch.setattr(tpu, "ragged_paged_attention", run_reference_attention)
    monkeypatch.setattr(tpu, "load_fused_delta_rule", lambda: run_reference_delta_rule)
    monkeypatch.setattr(
        check, "is_supported", lambda field, config, *_: config.recurrent or field == "attention_kernel"
    )
    monkeypatch.setattr("tact_jax.engine.engine.select_kernels", check.select_kernels.__wrapped__)

"""Configures JAX's persistent compilation cache, which is process-wide state."""

from tact_jax.utils.storage import get_cache_directory


def enable_compilation_cache() -> None:
    """Stores compiled programs in the user's cache directory, or in JAX_COMPILATION_CACHE_DIR if that is set."""
    import jax

    if jax.config.values["jax_compilation_cache_dir"] is None:
        jax.config.update("jax_compilation_cache_dir", str(get_cache_directory() / "xla"))
    # The programs are many and small, and by default JAX stores only those that take a second to compile.
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.0)

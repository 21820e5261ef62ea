"""JAX's persistent compilation cache."""

import os
from pathlib import Path

_MIN_COMPILE_TIME_OPTION = "jax_persistent_cache_min_compile_time_secs"
_MIN_COMPILE_SECONDS = 0.1  # JAX's default, 1, omits the programs before and after the step


def enable_compile_cache() -> None:
    """Caches compiled programs on disk. Call it after `initialize_distributed`.

    Only process 0 writes the cache. On GPUs the processes share the autotuning of each program, so
    if only some of them find it cached, the others wait for up to 24 hours. With several hosts, the
    cache is therefore used only in a directory that JAX_COMPILATION_CACHE_DIR names.
    """
    import jax

    directory = os.environ.get("JAX_COMPILATION_CACHE_DIR")
    if directory is None and jax.process_count() == 1:
        cache_root = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        directory = str(cache_root / "vos-jax" / "compiled")
    jax.config.update("jax_compilation_cache_dir", directory)
    if _MIN_COMPILE_TIME_OPTION.upper() not in os.environ:
        jax.config.update(_MIN_COMPILE_TIME_OPTION, _MIN_COMPILE_SECONDS)

"""XLA options for the programs that run a network in inference. Accelerators ignore them."""

import jax
import numpy as np


def select_compiler_options(jax_version: tuple[int, ...], extensions: set[str]) -> dict[str, str]:
    """Returns the `compiler_options` of a top-level `jax.jit`.

    Args:
      jax_version: as in `jax.__version_info__`.
      extensions: the CPU's SIMD extensions, by NumPy's names.
    """
    # This pass splits each reduction into several kernels, which lengthens the compilation and does
    # not speed up the step. The large float sums run in YNNPACK without it.
    options = {"xla_disable_hlo_passes": "tree_reduction_rewriter"}
    # With AVX2 but not AVX-512, YNNPACK's products with a long inner axis take up to twice as long
    # as Eigen's. Its fused attention and convolutions remain faster. The option is experimental, so
    # it is set only for the release in which it was measured.
    if jax_version[:2] == (0, 12) and "X86_V3" in extensions and "X86_V4" not in extensions:
        options["xla_cpu_experimental_ynn_fusion_type"] = (
            "LIBRARY_FUSION_TYPE_REDUCE,LIBRARY_FUSION_TYPE_INDIVIDUAL_CONVOLUTION"
        )
    return options


def _list_simd_extensions() -> set[str]:
    groups = np.show_config(mode="dicts").get("SIMD Extensions", {})  # omitted if empty
    return {*groups.get("baseline", ()), *groups.get("found", ())}


INFERENCE_OPTIONS = select_compiler_options(jax.__version_info__, _list_simd_extensions())

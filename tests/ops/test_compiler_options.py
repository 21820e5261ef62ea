import jax
import numpy as np
import pytest

from vos_jax.ops.compiler_options import select_compiler_options

FUSION_OPTION = "xla_cpu_experimental_ynn_fusion_type"


@pytest.mark.parametrize(
    ("version", "extensions", "expected"),
    [
        ((0, 12, 2), {"X86_V2", "X86_V3"}, True),
        ((0, 12, 2), {"X86_V3", "X86_V4"}, False),
        ((0, 12, 2), {"NEON", "ASIMD"}, False),
        ((0, 11, 2), {"X86_V3"}, False),
        ((0, 13, 0), {"X86_V3"}, False),
    ],
)
def test_experimental_option_is_set_only_where_it_was_measured(version, extensions, expected):
    assert (FUSION_OPTION in select_compiler_options(version, extensions)) == expected


def test_avx2_options_take_products_out_of_ynnpack():
    options = select_compiler_options(jax.__version_info__, {"X86_V3"})
    if FUSION_OPTION not in options:
        pytest.skip("the option is not used with this JAX release")
    a = np.random.default_rng(0).standard_normal((256, 256), np.float32)
    a = jax.device_put(a, jax.devices("cpu")[0])
    program = jax.jit(lambda x: x @ x, compiler_options=options).lower(a).compile()
    assert "ynn_fusion" not in program.as_text()
    np.testing.assert_allclose(program(a), np.asarray(a) @ np.asarray(a), atol=1e-3)

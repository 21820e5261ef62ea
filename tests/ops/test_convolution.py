"""The tuned layers against reference implementations, with their gradients."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import vos_jax
from vos_jax.ops.convolution import Conv
from vos_jax.ops.resampling import apply_max_pool, upsample_bilinear
from vos_jax.ops.target import Target, use_target


def make_noise(*shape):
    return np.random.default_rng(len(shape)).standard_normal(shape, np.float32)


def assert_same_with_gradients(apply_tuned, apply_reference, *arguments):
    def compute_value_and_gradients(function):
        y, backward = jax.vjp(function, *arguments)
        return y, backward(make_noise(*y.shape))

    for a, b in zip(
        *jax.jit(
            lambda: [
                jax.tree.leaves(compute_value_and_gradients(f))
                for f in (apply_tuned, apply_reference)
            ]
        )(),
        strict=True,
    ):
        np.testing.assert_allclose(a, b, atol=2e-5 * np.abs(b).max())


@pytest.mark.parametrize(
    ("size", "features"),
    [((1, 1), 32), ((7, 11), 40), ((37, 130), 32), ((7, 11), 2)],
    ids=["one pixel", "one strip", "several strips", "few channels"],
)
def test_tuned_convolution_matches_flax(size, features):
    def apply_tuned(x, kernel):
        tuned = vos_jax.tune({"params": {"kernel": kernel}}, training=True)
        assert bool(tuned["tuned"]) == (features > 2)
        with use_target(Target(is_cpu=True)):
            return jax.vmap(lambda x: Conv(features, use_bias=False).apply(tuned, x))(x)

    def apply_reference(x, kernel):
        return nn.Conv(features, (3, 3), use_bias=False).apply({"params": {"kernel": kernel}}, x)

    assert_same_with_gradients(
        apply_tuned, apply_reference, make_noise(2, *size, 48), make_noise(3, 3, 48, features)
    )


@pytest.mark.parametrize("size", [(8, 6), (7, 9)])
def test_max_pool_matches_flax(size):
    def apply_reference(x):
        return nn.max_pool(x, (3, 3), (2, 2), ((1, 1), (1, 1)))

    assert_same_with_gradients(apply_max_pool, apply_reference, jnp.exp(make_noise(*size, 3)))


@pytest.mark.parametrize("factor", [2, 4])
def test_upsample_is_bilinear(factor):
    x = make_noise(3, 5, 2)
    expected = jax.image.resize(x, (3 * factor, 5 * factor, 2), "bilinear")
    np.testing.assert_allclose(upsample_bilinear(x, factor), expected, atol=1e-6)

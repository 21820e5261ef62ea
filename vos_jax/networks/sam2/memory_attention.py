"""SAM 2.1's memory attention: image embeddings attend to one object's bank and pointers."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from vos_jax.bank import Bank
from vos_jax.matching import Tokens
from vos_jax.networks.base import Memory
from vos_jax.networks.sam2 import pointers
from vos_jax.networks.sam2.blocks import (
    Mlp,
    apply_dense,
    apply_layer_norm,
    compute_sine_frequencies,
    compute_sine_position_encoding,
)
from vos_jax.networks.sam2.memory_encoder import ENTRY_WIDTH
from vos_jax.ops.attention import compute_attention
from vos_jax.ops.precision import multiply_matrices

_MAX_AGE = 6  # older entries use this age's encoding; input masks have a separate encoding
_USAGE_STRIDE = 7  # counting the hits of all queries would nearly double the cost of a read


class Rotary(nn.Module):
    """A projection whose channel pairs are rotated by their cell's column and row."""

    features: int
    side: int

    @nn.compact
    def __call__(self, channels: int) -> jax.tree_util.Partial:
        """Returns the projection as a pure function, which `lax` loops can call."""
        kernel = self.param("kernel", nn.linear.default_kernel_init, (channels, self.features))
        bias = self.param("bias", nn.initializers.zeros, (self.features,))
        # Deinterleaving the channel pairs avoids strided access, and preserves dot products.
        order = np.r_[0 : self.features : 2, 1 : self.features : 2]
        cos, sin = _compute_rotations(self.side, self.features)
        return jax.tree_util.Partial(_project_and_rotate, kernel[:, order], bias[order], cos, sin)


def _project_and_rotate(
    kernel: Array, bias: Array, cos: Array, sin: Array, x: Array, cells: Array | slice
) -> Array:
    halves = (multiply_matrices(x, kernel) + bias).reshape(len(x), 2, -1)
    cos, sin = jnp.asarray(cos)[cells, None], jnp.asarray(sin)[cells, None]
    rotated = halves * cos + halves[:, ::-1] * sin * np.array([[-1], [1]], np.float32)
    return rotated.reshape(len(x), -1).astype(x.dtype)


@functools.cache
def _compute_rotations(side: int, features: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the rotations' cosines and sines [cell, features / 2]. Cell 0 has angle 0."""
    rows, columns = np.divmod(np.arange(side * side, dtype=np.float32)[:, None], side)
    frequencies = compute_sine_frequencies(features // 2)[::2]
    angles = np.concatenate([columns * frequencies, rows * frequencies], 1)
    return np.cos(angles), np.sin(angles)


class SelfAttention(nn.Module):
    side: int

    @nn.compact
    def __call__(self, x: Array) -> Array:
        width, y = x.shape[-1], apply_layer_norm(x, "norm")
        q, k = (Rotary(width, self.side, name=n)(width)(y, slice(None)) for n in ("query", "key"))
        return x + apply_dense(
            compute_attention(q, k, apply_dense(y, width, "value"), heads=1), width, "out"
        )


class BankAttention(nn.Module):
    side: int

    @nn.compact
    def __call__(
        self, x: Array, memory: Memory, slot: Array, age_codes: Array, pointer_tokens: Tokens
    ) -> tuple[Array, Array]:
        width = x.shape[-1]
        queries = Rotary(width, self.side, name="query")(width)(
            apply_layer_norm(x, "norm"), slice(None)
        )
        key = Rotary(width, self.side, name="key")(ENTRY_WIDTH)
        position_encoding = jnp.asarray(compute_sine_position_encoding(self.side, ENTRY_WIDTH))

        def create_tokens(rows: Bank) -> Tokens:
            entries = rows.entries["token"]
            age = jnp.where(
                rows.given, _MAX_AGE, jnp.clip(memory.frame - rows.birth, 1, _MAX_AGE) - 1
            )
            encoded_entries = (
                entries + position_encoding[rows.position] + jnp.asarray(age_codes)[age]
            )
            keys, log_weights = (
                key(encoded_entries.astype(x.dtype), rows.position),
                _compute_log_weights(rows),
            )
            return Tokens(keys, entries, rows.valid, log_weights)

        extra = pointer_tokens._replace(keys=key(pointer_tokens.keys.astype(x.dtype), slice(1)))
        readout = memory.read(slot, queries, create_tokens, extra, _USAGE_STRIDE)
        # Values are a linear map of the entries, so the map commutes with the weighted mean.
        values = apply_dense(readout.values, width, "value")
        return x + apply_dense(values, width, "out"), readout.hits


def _compute_log_weights(rows: Bank) -> Array | float:
    counts = rows.entries.get("count")  # present only with `network.thin`
    return 0.0 if counts is None else jnp.log(jnp.where(rows.valid, counts[:, 0], 1))


class FeedForward(nn.Module):
    @nn.compact
    def __call__(self, x: Array) -> Array:
        return x + Mlp((8 * x.shape[-1], x.shape[-1]), name="mlp")(apply_layer_norm(x, "norm"))


class MemoryAttention(nn.Module):
    side: int  # of the grid, in cells
    depth: int

    def setup(self) -> None:
        self.among_cells = [SelfAttention(self.side) for _ in range(self.depth)]
        self.to_bank = [BankAttention(self.side) for _ in range(self.depth)]
        self.feed_forward = [FeedForward() for _ in range(self.depth)]
        self.norm = nn.LayerNorm(1e-5, use_fast_variance=False)
        self.pointer_age = nn.Dense(ENTRY_WIDTH)
        shape = (_MAX_AGE + 1, ENTRY_WIDTH)
        self.age_codes = self.param("age_codes", nn.initializers.normal(0.02), shape)

    def compute_queries(self, image_embeddings: Array) -> Array:
        """Applies the object-independent first self-attention to [cell, channel]."""
        encoding = 0.1 * compute_sine_position_encoding(self.side, image_embeddings.shape[-1])
        return self.among_cells[0](image_embeddings + encoding.astype(image_embeddings.dtype))

    def __call__(self, x: Array, memory: Memory, slot: Array) -> tuple[Array, Array]:
        """Returns the memory-conditioned embeddings [cell, channel] and the hits [row].

        Args:
          x: [cell, channel], from `compute_queries`.
          memory: the bank, with the `Pointers` as its state.
          slot: int32 scalar, the object's slot.
        """
        slot_pointers = jax.tree.map(lambda rows: rows[slot], memory.state)
        pointer_tokens = self._create_pointer_tokens(slot_pointers, memory.frame)
        hits = []
        for layer in range(self.depth):
            x = self.among_cells[layer](x) if layer else x
            x, layer_hits = self.to_bank[layer](x, memory, slot, self.age_codes, pointer_tokens)
            x = self.feed_forward[layer](x)
            hits.append(layer_hits)
        return self.norm(x).astype(x.dtype), hits[self.depth // 2]  # the middle layer's usage

    def _create_pointer_tokens(self, slot_pointers: pointers.Pointers, frame: Array) -> Tokens:
        """Splits each pointer into tokens of `ENTRY_WIDTH` channels, with unprojected keys."""
        width = slot_pointers.vectors.shape[-1]
        relative_ages = slot_pointers.get_ages(frame) / pointers.RECENT_POINTER_COUNT
        angles = relative_ages[:, None] * compute_sine_frequencies(width // 2)
        ages = self.pointer_age(jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], 1))
        tokens_per_pointer, values = (
            width // ENTRY_WIDTH,
            slot_pointers.vectors.reshape(-1, ENTRY_WIDTH),
        )
        return Tokens(
            values + ages.repeat(tokens_per_pointer, 0),
            values,
            (slot_pointers.birth >= 0).repeat(tokens_per_pointer),
        )

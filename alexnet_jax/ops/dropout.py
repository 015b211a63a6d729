"""Dropout whose mask is a function of (key, example, unit), so that any device can make just its part."""

import jax
import jax.numpy as jnp


def _scramble(x: jax.Array) -> jax.Array:
    """MurmurHash3's finaliser: each input bit flips each output bit half of the time."""
    x = (x ^ x >> 16) * jnp.uint32(0x85EBCA6B)
    x = (x ^ x >> 13) * jnp.uint32(0xC2B2AE35)
    return x ^ x >> 16


def dropout(x: jax.Array, rate: float, key: jax.Array, examples: jax.Array, units: jax.Array) -> jax.Array:
    """`examples` and `units` number the rows and columns of `x` within the whole activation."""
    salts = jax.random.bits(key, (2,), jnp.uint32)
    rows, columns = (
        _scramble(ids.astype(jnp.uint32) + salt) for ids, salt in zip((examples, units), salts, strict=True)
    )
    keep = _scramble(rows[:, None] + columns) >= jnp.uint32(int(rate * 2**32))
    return jnp.where(keep, x / (1 - rate), 0)

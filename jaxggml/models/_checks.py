"""Errors for bad arguments, which name the argument and its value."""

import math
import numbers
from collections.abc import Iterable

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike


def integer(name: str, value: object, lowest: int, highest: float = math.inf) -> int:
    if not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    number(name, value, lowest, highest)
    return int(value)


def number(name: str, value: object, lowest: float, highest: float = math.inf) -> float:
    if not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, not {value!r}")
    if not lowest <= float(value) <= highest:
        allowed = f"at least {lowest}" if highest == math.inf else f"from {lowest} to {highest}"
        raise ValueError(f"{name} must be {allowed}, not {value}")
    return float(value)


def integers(name: str, values: ArrayLike) -> jax.Array:
    """As int32. Values past its range stay out of range, where a cast would wrap them back in."""
    on_device = any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(values))
    array = jnp.asarray(values) if on_device else np.asarray(values)
    if not jnp.issubdtype(array.dtype, jnp.integer):
        raise TypeError(f"{name} must be integers, not {jnp.result_type(array)}")
    if not np.can_cast(array.dtype, np.int32):
        array = array.clip(-1 if array.dtype.kind == "i" else 0, 2**31 - 1)
    return jnp.asarray(array, jnp.int32)


def token_ids(name: str, tokens: Iterable[int], vocabulary: float = math.inf) -> list[int]:
    if isinstance(tokens, Iterable) and not hasattr(tokens, "shape"):
        try:
            ids = np.asarray(tokens if isinstance(tokens, str) else list(tokens))
        except ValueError:  # Lists of different lengths within it.
            ids = np.asarray(None)
    else:
        ids = np.asarray(tokens)
    if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
        raise TypeError(f"{name} must be a list of token ids, not {tokens!r:.60}")
    if (outside := ids[(ids < 0) | (ids >= vocabulary)]).size:
        size = "" if vocabulary == math.inf else f" of {vocabulary} tokens"
        raise ValueError(f"{name} has the token {outside[0]}, outside the vocabulary{size}")
    return list(ids.tolist())


def floats(name: str, values: ArrayLike) -> jax.Array:
    if not jnp.issubdtype((array := jnp.asarray(values)).dtype, jnp.floating):
        raise TypeError(f"{name} must be floats, not {array.dtype}")
    return array

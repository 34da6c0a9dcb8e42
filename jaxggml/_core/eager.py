"""Makes an eager call of a public function as quick as one of a jitted function."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
import numpy as np

from jaxggml._core.array import QuantizedArray

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_OPERANDS = (QuantizedArray, jax.Array, type(None))
_CONSTANTS = (str, float, int, type, np.dtype, jax.lax.Precision, type(None))


def checked_once(
    *static: str,
) -> Callable[[Callable[Arguments, Result]], Callable[Arguments, Result]]:
    """Lets `jax.jit` remember a function's checks, which take longer than a small kernel.

    Other arguments, such as lists or NumPy's 64-bit ids, go to the function as they are, since jit
    would convert them first.

    Args:
        static: The keyword-only parameters that are not operands.
    """

    def decorate(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
        jitted = jax.jit(function, static_argnames=static, inline=True)

        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            for value in args:
                if not isinstance(value, _OPERANDS):
                    return function(*args, **kwargs)
            for name, value in kwargs.items():
                if not isinstance(value, _CONSTANTS if name in static else _OPERANDS):
                    return function(*args, **kwargs)
            return jitted(*args, **kwargs)

        return call

    return decorate

"""`quantized`: traces a function as if its weights were floats, and runs it on their blocks."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxggml._core.array import QuantizedArray
from jaxggml._core.checks import as_float_dtype
from jaxggml._core.stack import DType
from jaxggml._interop.interpreter import Interpreter
from jaxggml._interop.kernel import QuantizedKernel, is_quantized
from jaxggml._interop.state import keeping_state
from jaxggml._interop.tracing import trace, without_forwarding
from jaxggml._interop.view import View

Result = TypeVar("Result")


def quantized(
    function: Callable[..., Result], *, strict: bool = False, dtype: DTypeLike = jnp.float32
) -> Callable[..., Result]:
    """`function`, which was written for float weights, for arguments that hold quantized ones.

    Its `dot`s, `einsum`s, lookups and `ragged_dot`s run on the blocks, also through transposes,
    reshapes, slices, casts, `jit` and control flow. Anything else dequantizes, with a warning.
    Changes to Flax NNX's objects among the arguments are kept, as by `nnx.jit`.

    Args:
        function: Traced on every call, so put `jax.jit` around the result. Its arguments are any
            pytrees. It sees a float array in place of each `QuantizedArray` or `QuantizedKernel`.
        strict: Whether to raise a `ValueError` where a weight would be dequantized.
        dtype: The type of the arrays that `function` sees.
    """
    if not callable(function):
        raise TypeError(f"quantized: needs a function, got {function!r}")
    seen_as, interpreter = as_float_dtype("quantized", dtype), Interpreter(strict)

    # A callable model's attributes are not copied, but its weights count as arguments.
    @functools.wraps(function, updated=())
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        if inspect.ismethod(function):
            inputs = _Call(function.__func__, (function.__self__, *args), kwargs)
        else:
            inputs = _Call(function, args, kwargs)
        return keeping_state(functools.partial(_run, interpreter, seen_as), _Call.run, inputs)

    return wrapped


class _Call(NamedTuple):
    """Its fields begin the names that messages give to weights."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def run(self) -> Any:
        return self.function(*self.args, **self.kwargs)


def _run(
    interpreter: Interpreter, dtype: DType, function: Callable[[Any], Any], inputs: Any
) -> Any:
    named, tree = jax.tree.flatten_with_path(inputs, is_quantized)
    leaves = [leaf for _, leaf in named]
    views = {}
    for i, (path, leaf) in enumerate(named):
        if is_quantized(leaf) and 0 not in leaf.shape:
            # NNX holds an object's arrays in the first of its `states`.
            name = jax.tree_util.keystr(path).removeprefix(".").replace(".states[0]", "")
            views[i] = _view(leaf, dtype, name)
        elif is_quantized(leaf):
            leaves[i] = leaf.dequantize(dtype)

    # Only the weights are traced, so that other arguments and results may be anything.
    outputs: list[Any] = []

    def with_floats(floats: dict[int, jax.Array]) -> dict[int, jax.Array]:
        given = jax.tree.unflatten(tree, [floats.get(i, leaf) for i, leaf in enumerate(leaves)])
        results, structure = jax.tree.flatten(function(given))
        outputs.extend([[None if isinstance(y, jax.Array) else y for y in results], structure])
        return {i: y for i, y in enumerate(results) if isinstance(y, jax.Array)}

    types = trace(lambda: {i: view.dequantize() for i, view in views.items()}).types
    traced = without_forwarding(trace(with_floats, types))
    results, structure = outputs
    for i, value in zip(traced.types, interpreter.run(traced, list(views.values())), strict=True):
        # A weight that comes back untouched, as in a model with a new state, stays as it was.
        same = [leaves[j] for j, view in views.items() if _is_same(value, view)]
        results[i] = same[0] if same else interpreter.dense(value, "the function returns it")
    return structure.unflatten(results)


def _view(w: QuantizedArray | QuantizedKernel, dtype: DType, name: str) -> View:
    if isinstance(w, QuantizedKernel):
        return View.of(w.matrix.mT, dtype, name).reshape(w.shape)
    return View.of(w, dtype, name)


def _is_same(value: Any, view: View) -> bool:
    if not isinstance(value, View) or value.stored is not view.stored:
        return False
    return value.axes == view.axes and value.dtype == view.dtype

"""Times ggml-cuda through its C interface."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from ctypes import c_bool, c_char_p, c_float, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from benchmarks.caches import CacheCase
from benchmarks.cases import Case, median_microseconds

_F32, _F16, _I32 = 0, 1, 26

# Microseconds per call, and the last call's result.
Timing = tuple[float, NDArray[np.float32]]
_WARNING = 3


class _InitParams(ctypes.Structure):
    _fields_ = (("mem_size", c_size_t), ("mem_buffer", c_void_p), ("no_alloc", c_bool))


_Logger = ctypes.CFUNCTYPE(None, c_int, c_char_p, c_void_p)

# Result type, then argument types.
_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "ggml_log_set": (None, _Logger, c_void_p),
    "ggml_init": (c_void_p, _InitParams),
    "ggml_free": (None, c_void_p),
    "ggml_new_tensor_4d": (c_void_p, c_void_p, c_int, *[c_int64] * 4),
    "ggml_nelements": (c_int64, c_void_p),
    "ggml_permute": (c_void_p, c_void_p, c_void_p, *[c_int] * 4),
    "ggml_flash_attn_ext": (*[c_void_p] * 6, *[c_float] * 3),
    "ggml_mul_mat": (c_void_p,) * 4,
    "ggml_mul_mat_id": (c_void_p,) * 5,
    "ggml_new_graph_custom": (c_void_p, c_void_p, c_size_t, c_bool),
    "ggml_build_forward_expand": (None, c_void_p, c_void_p),
    "ggml_backend_cuda_init": (c_void_p, c_int),
    "ggml_backend_alloc_ctx_tensors": (c_void_p, c_void_p, c_void_p),
    "ggml_backend_tensor_set": (None, c_void_p, c_void_p, c_size_t, c_size_t),
    "ggml_backend_tensor_get": (None, c_void_p, c_void_p, c_size_t, c_size_t),
    "ggml_backend_graph_compute_async": (c_int, c_void_p, c_void_p),
    "ggml_backend_synchronize": (None, c_void_p),
    "ggml_backend_buffer_free": (None, c_void_p),
    "ggml_backend_free": (None, c_void_p),
}


@_Logger
def _warnings_only(level: int, text: bytes, _: object) -> None:
    if level >= _WARNING:
        print(text.decode(), end="")


class Ggml:
    def __init__(self, libraries: Path) -> None:
        self._c = ctypes.CDLL(str(libraries / "libggml-cuda.so"))
        for name, (result, *arguments) in _SIGNATURES.items():
            function = getattr(self._c, name)
            function.restype, function.argtypes = result, arguments
        self._c.ggml_log_set(_warnings_only, None)

    def time(self, case: Case) -> Timing:
        def products(context: int, tensor: Callable[..., int]) -> list[int]:
            weights = [tensor(w, case.qtype, case.k, case.n, case.experts) for w in case.weights()]
            x = tensor(case.x(), _F32, case.k, *((1, case.tokens) if case.used else (case.tokens,)))

            def product(w: int, ids: NDArray[np.int32]) -> Any:
                if not case.used:
                    return self._c.ggml_mul_mat(context, w, x)
                chosen = tensor(ids, _I32, case.used, case.tokens)
                return self._c.ggml_mul_mat_id(context, w, x, chosen)

            return [product(weights[i % len(weights)], ids) for i, ids in enumerate(case.ids())]

        return self._time(products, case.rounds)

    def time_attention(self, case: CacheCase) -> Timing:
        """For one token over a full cache, laid out and masked as llama.cpp does it."""

        def attentions(context: int, tensor: Callable[..., int]) -> list[int]:
            def by_head(values: NDArray[Any], type_id: int) -> Any:
                stored = tensor(values, type_id, case.head_size, *values.shape[2::-1])
                return self._c.ggml_permute(context, stored, 0, 2, 1, 3)

            q = by_head(case.q(), _F32)
            cache = case.cache()
            caches = [[by_head(half, case.qtype) for half in cache] for _ in range(case.copies)]
            visible = np.zeros((case.sequences, 1, 1, case.capacity), np.float16)
            mask, scale = tensor(visible, _F16, *visible.shape[::-1]), case.head_size**-0.5
            return [
                self._c.ggml_flash_attn_ext(context, q, *caches[i % len(caches)], mask, scale, 0, 0)
                for i in range(case.calls)
            ]

        return self._time(attentions, case.rounds)

    def _time(self, make_calls: Callable[..., list[int]], rounds: int) -> Timing:
        c = self._c
        backend = c.ggml_backend_cuda_init(0)
        context = c.ggml_init(_InitParams(mem_size=16 << 20, no_alloc=True))
        inputs: list[tuple[int, NDArray[Any]]] = []

        def tensor(values: NDArray[Any], type_id: int, *fastest_first: int) -> int:
            shape = (*fastest_first, 1, 1)[:4]
            inputs.append((c.ggml_new_tensor_4d(context, type_id, *shape), values))
            return inputs[-1][0]

        calls = make_calls(context, tensor)
        graph = c.ggml_new_graph_custom(context, 4 * len(calls) + 8, False)
        for y in calls:
            c.ggml_build_forward_expand(graph, y)
        memory = c.ggml_backend_alloc_ctx_tensors(context, backend)
        for handle, values in inputs:
            c.ggml_backend_tensor_set(handle, values.ctypes.data, 0, values.nbytes)

        def replay() -> None:
            for _ in range(rounds):
                c.ggml_backend_graph_compute_async(backend, graph)
            c.ggml_backend_synchronize(backend)

        time = median_microseconds(replay) / (rounds * len(calls))
        result = np.empty(c.ggml_nelements(calls[-1]), np.float32)
        c.ggml_backend_tensor_get(calls[-1], result.ctypes.data, 0, result.nbytes)
        c.ggml_backend_buffer_free(memory)
        c.ggml_free(context)
        c.ggml_backend_free(backend)
        return time, result

"""Times ggml-cuda through its C interface."""

from __future__ import annotations

import ctypes
from ctypes import c_bool, c_char_p, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from benchmarks.cases import Case

_F32, _I32 = 0, 26
_WARNING = 3


class _InitParams(ctypes.Structure):
    _fields_ = (("mem_size", c_size_t), ("mem_buffer", c_void_p), ("no_alloc", c_bool))


_Logger = ctypes.CFUNCTYPE(None, c_int, c_char_p, c_void_p)

# Result type, then argument types.
_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "ggml_log_set": (None, _Logger, c_void_p),
    "ggml_init": (c_void_p, _InitParams),
    "ggml_free": (None, c_void_p),
    "ggml_new_tensor_3d": (c_void_p, c_void_p, c_int, c_int64, c_int64, c_int64),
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

    def time(self, case: Case) -> tuple[float, NDArray[np.float32]]:
        """Microseconds per call, and the last call's result."""
        c = self._c
        backend = c.ggml_backend_cuda_init(0)
        context = c.ggml_init(_InitParams(mem_size=16 << 20, no_alloc=True))
        inputs: list[tuple[int, NDArray[Any]]] = []

        def tensor(values: NDArray[Any], type_id: int, *fastest_first: int) -> int:
            inputs.append((c.ggml_new_tensor_3d(context, type_id, *fastest_first), values))
            return inputs[-1][0]

        weights = [tensor(w, case.qtype, case.k, case.n, case.experts) for w in case.weights()]
        x = tensor(case.x(), _F32, case.k, *((1, case.tokens) if case.used else (case.tokens, 1)))
        graph = c.ggml_new_graph_custom(context, 4 * case.calls, False)
        for i, ids in enumerate(case.ids()):
            w = weights[i % len(weights)]
            if case.used:
                y = c.ggml_mul_mat_id(context, w, x, tensor(ids, _I32, case.used, case.tokens, 1))
            else:
                y = c.ggml_mul_mat(context, w, x)
            c.ggml_build_forward_expand(graph, y)
        memory = c.ggml_backend_alloc_ctx_tensors(context, backend)
        for handle, values in inputs:
            c.ggml_backend_tensor_set(handle, values.ctypes.data, 0, values.nbytes)

        def replay() -> None:
            for _ in range(case.rounds):
                c.ggml_backend_graph_compute_async(backend, graph)
            c.ggml_backend_synchronize(backend)

        time = case.microseconds_per_call(replay)
        result = np.empty(case.tokens * max(case.used, 1) * case.n, np.float32)
        c.ggml_backend_tensor_get(y, result.ctypes.data, 0, result.nbytes)
        c.ggml_backend_buffer_free(memory)
        c.ggml_free(context)
        c.ggml_backend_free(backend)
        return time, result

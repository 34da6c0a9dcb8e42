"""Times ggml through its C interface."""

from __future__ import annotations

import contextlib
import ctypes
import itertools
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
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
    "ggml_backend_alloc_ctx_tensors": (c_void_p, c_void_p, c_void_p),
    "ggml_backend_tensor_set": (None, c_void_p, c_void_p, c_size_t, c_size_t),
    "ggml_backend_tensor_get": (None, c_void_p, c_void_p, c_size_t, c_size_t),
    "ggml_backend_graph_compute_async": (c_int, c_void_p, c_void_p),
    "ggml_backend_synchronize": (None, c_void_p),
    "ggml_backend_buffer_free": (None, c_void_p),
    "ggml_backend_free": (None, c_void_p),
}
_CUDA_SIGNATURES = {"ggml_backend_cuda_init": (c_void_p, c_int)}
_CPU_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "ggml_get_data": (c_void_p, c_void_p),
    "ggml_backend_cpu_init": (c_void_p,),
    "ggml_backend_cpu_reg": (c_void_p,),
    "ggml_backend_cpu_buffer_type": (c_void_p,),
    "ggml_backend_cpu_set_n_threads": (None, c_void_p, c_int),
    "ggml_backend_get_device": (c_void_p, c_void_p),
    "ggml_backend_reg_get_proc_address": (c_void_p, c_void_p, c_char_p),
    "ggml_backend_buft_name": (c_char_p, c_void_p),
    "ggml_backend_alloc_ctx_tensors_from_buft": (c_void_p,) * 3,
    "ggml_backend_dev_supports_op": (c_bool, c_void_p, c_void_p),
}


@_Logger
def _warnings_only(level: int, text: bytes, _: object) -> None:
    if level >= _WARNING:
        print(text.decode(), end="")


def _load(library: Path, signatures: dict[str, tuple[Any, ...]]) -> ctypes.CDLL:
    c = ctypes.CDLL(str(library))
    for name, (result, *arguments) in (_SIGNATURES | signatures).items():
        function = getattr(c, name)
        function.restype, function.argtypes = result, arguments
    c.ggml_log_set(_warnings_only, None)
    return c


class Ggml:
    """The CUDA backend."""

    def __init__(self, libraries: Path) -> None:
        self._c = _load(libraries / "libggml-cuda.so", _CUDA_SIGNATURES)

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


class GgmlCpu:
    """The CPU backend."""

    def __init__(self, libraries: Path, threads: int) -> None:
        c = self._c = _load(libraries / "libggml-cpu.so", _CPU_SIGNATURES)
        self._backend = c.ggml_backend_cpu_init()
        self._device = c.ggml_backend_get_device(self._backend)
        c.ggml_backend_cpu_set_n_threads(self._backend, threads)
        address = c.ggml_backend_reg_get_proc_address(
            c.ggml_backend_cpu_reg(), b"ggml_backend_dev_get_extra_bufts"
        )
        extra = ctypes.CFUNCTYPE(ctypes.POINTER(c_void_p), c_void_p)(address)(self._device)
        self._buffer_types = [*itertools.takewhile(bool, extra), c.ggml_backend_cpu_buffer_type()]

    def store(
        self, case: Case, weights: Sequence[NDArray[Any]], cleanup: contextlib.ExitStack
    ) -> tuple[list[int], str]:
        """Tensors of `weights`, and the name of their buffer type.

        As in llama.cpp, that is the first that can multiply them, and those that repack come first.
        """
        c = self._c
        for buffer_type in self._buffer_types:
            context, probe = self._context(cleanup), self._context(cleanup)
            tensors = [self._matrix(context, case.qtype, case.n, case.k) for _ in weights]
            memory = c.ggml_backend_alloc_ctx_tensors_from_buft(context, buffer_type)
            cleanup.callback(c.ggml_backend_buffer_free, memory)
            product = c.ggml_mul_mat(probe, tensors[0], self._matrix(probe, _F32, 512, case.k))
            if c.ggml_backend_dev_supports_op(self._device, product):
                break
        with ThreadPoolExecutor() as pool:  # Repacking takes longer than the timing does.
            list(pool.map(self._fill, tensors, weights))
        return tensors, c.ggml_backend_buft_name(buffer_type).decode()

    def products(
        self, tensors: Sequence[int], x: NDArray[np.float32], cleanup: contextlib.ExitStack
    ) -> Callable[[], NDArray[np.float32]]:
        """A function that multiplies `x` by each tensor in turn, and gives the last result."""
        c, context = self._c, self._context(cleanup)
        activations = self._matrix(context, _F32, *x.shape)
        calls = [c.ggml_mul_mat(context, w, activations) for w in tensors]
        graph = c.ggml_new_graph_custom(context, 2 * len(calls) + 8, False)
        for y in calls:
            c.ggml_build_forward_expand(graph, y)
        memory = c.ggml_backend_alloc_ctx_tensors(context, self._backend)
        cleanup.callback(c.ggml_backend_buffer_free, memory)
        self._fill(activations, x)
        count = c.ggml_nelements(calls[-1])
        result = np.ctypeslib.as_array((c_float * count).from_address(c.ggml_get_data(calls[-1])))

        def replay() -> NDArray[np.float32]:
            c.ggml_backend_graph_compute_async(self._backend, graph)
            c.ggml_backend_synchronize(self._backend)
            return result

        return replay

    def _context(self, cleanup: contextlib.ExitStack) -> Any:
        context = self._c.ggml_init(_InitParams(mem_size=16 << 20, no_alloc=True))
        cleanup.callback(self._c.ggml_free, context)
        return context

    def _matrix(self, context: int, type_id: int, rows: int, columns: int) -> Any:
        return self._c.ggml_new_tensor_4d(context, type_id, columns, rows, 1, 1)

    def _fill(self, tensor: int, values: NDArray[Any]) -> None:
        self._c.ggml_backend_tensor_set(tensor, values.ctypes.data, 0, values.nbytes)

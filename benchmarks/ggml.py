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
from jaxggml import QType

_F32, _F16, _I32 = 0, 1, 26
_TYPE_IDS = {"float32": _F32, "float16": _F16, "int32": _I32}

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
    "ggml_view_4d": (c_void_p, c_void_p, c_void_p, *[c_int64] * 4, *[c_size_t] * 4),
    "ggml_rope": (*[c_void_p] * 4, c_int, c_int),
    "ggml_ssm_conv": (c_void_p,) * 4,
    "ggml_gated_delta_net": (*[c_void_p] * 8, c_int64),
    **{f"ggml_{name}": (c_void_p,) * 3 for name in ("relu", "sqr")},
    **{f"ggml_{name}": (c_void_p,) * 4 for name in ("add", "mul", "mul_mat")},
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


class Graph:
    """Calls of ggml's operations on one backend. `cleanup` frees their memory."""

    def __init__(self, c: ctypes.CDLL, backend: int, cleanup: contextlib.ExitStack) -> None:
        self._c, self._backend, self._cleanup = c, backend, cleanup
        self._context = c.ggml_init(_InitParams(mem_size=16 << 20, no_alloc=True))
        cleanup.callback(c.ggml_free, self._context)
        self._inputs: list[tuple[int, NDArray[Any]]] = []

    def tensor(self, values: NDArray[Any], qtype: QType | None = None) -> int:
        """A copy of `values`, which with a `qtype` are the bytes of its rows."""
        *rows, columns = values.shape
        if qtype is not None:
            columns = columns * values.itemsize // qtype.block_bytes * qtype.block_size
        type_id = _TYPE_IDS[values.dtype.name] if qtype is None else qtype
        handle = self.call("new_tensor_4d", type_id, *(columns, *rows[::-1], 1, 1, 1)[:4])
        self._inputs.append((handle, np.ascontiguousarray(values)))
        return handle

    def call(self, name: str, *arguments: Any) -> int:
        result: int = getattr(self._c, f"ggml_{name}")(self._context, *arguments)
        return result

    def by_head(self, tensor: int) -> int:
        """Swaps the heads and the tokens, as `flash_attn_ext` wants them."""
        return self.call("permute", tensor, 0, 2, 1, 3)

    def finish(self, results: Sequence[int]) -> None:
        """Allocates and fills the tensors. `results` are computed in their order."""
        c, self._last = self._c, results[-1]
        self._graph = c.ggml_new_graph_custom(self._context, 64 * len(results), False)
        for y in results:
            c.ggml_build_forward_expand(self._graph, y)
        memory = c.ggml_backend_alloc_ctx_tensors(self._context, self._backend)
        self._cleanup.callback(c.ggml_backend_buffer_free, memory)
        for handle, values in self._inputs:
            c.ggml_backend_tensor_set(handle, values.ctypes.data, 0, values.nbytes)

    def replay(self, rounds: int = 1) -> None:
        for _ in range(rounds):
            self._c.ggml_backend_graph_compute_async(self._backend, self._graph)
        self._c.ggml_backend_synchronize(self._backend)

    def last_result(self) -> NDArray[np.float32]:
        result = np.empty(self._c.ggml_nelements(self._last), np.float32)
        self._c.ggml_backend_tensor_get(self._last, result.ctypes.data, 0, result.nbytes)
        return result


class Ggml:
    """The CUDA backend."""

    def __init__(self, libraries: Path) -> None:
        self._c = _load(libraries / "libggml-cuda.so", _CUDA_SIGNATURES)

    def time(self, case: Case) -> Timing:
        def products(graph: Graph) -> list[int]:
            weights = [graph.tensor(w, case.qtype) for w in case.weights()]
            x = graph.tensor(case.x().reshape(case.tokens, *[1] * bool(case.used), case.k))

            def product(w: int, ids: NDArray[np.int32]) -> int:
                if not case.used:
                    return graph.call("mul_mat", w, x)
                return graph.call("mul_mat_id", w, x, graph.tensor(ids))

            return [product(weights[i % len(weights)], ids) for i, ids in enumerate(case.ids())]

        return self.time_calls(products, case.rounds)

    def time_attention(self, case: CacheCase) -> Timing:
        """For one token over a full cache, laid out and masked as llama.cpp does it."""

        def attentions(graph: Graph) -> list[int]:
            q, cache = graph.by_head(graph.tensor(case.q())), case.cache()
            caches = [
                [graph.by_head(graph.tensor(half, case.qtype)) for half in cache]
                for _ in range(case.copies)
            ]
            mask = graph.tensor(np.zeros((case.sequences, 1, 1, case.capacity), np.float16))
            scale = case.head_size**-0.5
            return [
                graph.call("flash_attn_ext", q, *caches[i % len(caches)], mask, scale, 0, 0)
                for i in range(case.calls)
            ]

        return self.time_calls(attentions, case.rounds)

    def time_calls(self, make_calls: Callable[[Graph], list[int]], rounds: int) -> Timing:
        with contextlib.ExitStack() as cleanup:
            backend = self._c.ggml_backend_cuda_init(0)
            cleanup.callback(self._c.ggml_backend_free, backend)
            graph = Graph(self._c, backend, cleanup)
            graph.finish(calls := make_calls(graph))
            time = median_microseconds(lambda: graph.replay(rounds)) / (rounds * len(calls))
            return time, graph.last_result()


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

    def graph(self, cleanup: contextlib.ExitStack) -> Graph:
        return Graph(self._c, self._backend, cleanup)

    def _context(self, cleanup: contextlib.ExitStack) -> Any:
        context = self._c.ggml_init(_InitParams(mem_size=16 << 20, no_alloc=True))
        cleanup.callback(self._c.ggml_free, context)
        return context

    def _matrix(self, context: int, type_id: int, rows: int, columns: int) -> Any:
        return self._c.ggml_new_tensor_4d(context, type_id, columns, rows, 1, 1)

    def _fill(self, tensor: int, values: NDArray[Any]) -> None:
        self._c.ggml_backend_tensor_set(tensor, values.ctypes.data, 0, values.nbytes)

"""Loads the native modules, registers their FFI targets, and says which kernels a platform uses.

The modules are installed beside the package, not inside it, so that a process started in a source
checkout finds them too.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import importlib.util
import os
import warnings
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any, NamedTuple

import jax
import jaxlib.version

PLAIN = "plain"
_XLA_PLATFORMS = {"cpu": "cpu", "cuda": "CUDA"}
_OLDEST_CARD = 80
MOST_SCRATCH_BYTES = 256 << 20  # At least kMostWorkspace and kMostPackedBytes in ffi/cuda/.
_REBUILD = "pip install --force-reinstall --no-deps --no-cache-dir ."

# The (platform, path) that a test has chosen, with None for all platforms. It is part of the key
# of JAX's caches.
_forced = jax.make_user_context(None)


_modules: dict[str, ModuleType] = {}


class Target(NamedTuple):
    """The native kernels that a lowering may call."""

    platform: str
    path: str


def load(interface: str) -> None:
    """Registers the FFI targets of the modules that are built, which must have this `interface`."""
    for platform, xla_platform in _XLA_PLATFORMS.items():
        if importlib.util.find_spec(name := f"_jaxggml_{platform}") is None:
            continue
        module = importlib.import_module(name)
        _check(module, interface)
        for target in module.targets():
            jax.ffi.register_ffi_target(target, module.handlers(), platform=xla_platform)
        _modules[platform] = module


def _check(module: ModuleType, interface: str) -> None:
    # After a checkout is updated, older kernels would overlook operands and give wrong results.
    if getattr(module, "interface", None) != interface:
        raise ImportError(
            f"{module.__file__} was built from another version of jaxggml. "
            f"Rebuild in jaxggml's source folder: {_REBUILD}"
        )
    # Registering handlers that are newer than the runtime would break all of JAX, not just us.
    if module.jaxlib_version > jaxlib.version.__version_info__:
        raise ImportError(
            f"jaxggml was built against a newer jaxlib than that of jax {jax.__version__}. "
            f"Upgrade jax, or rebuild in jaxggml's source folder: {_REBUILD}"
        )


def targets() -> list[str]:
    return sorted({target for module in _modules.values() for target in module.targets()})


def _cards() -> list[int]:
    """The compute capabilities of this process's CUDA cards, such as 90."""
    try:
        devices = jax.local_devices(backend="cuda")
    except RuntimeError:
        return []
    return sorted({round(10 * float(device.compute_capability)) for device in devices})


class _Code(NamedTuple):
    """The CUDA kernels, as compiled for one architecture."""

    architecture: int
    ptx: bool = False  # Otherwise machine code.

    def __str__(self) -> str:
        return f"{'compute' if self.ptx else 'sm'}_{self.architecture}"

    def runs_on(self, card: int) -> bool:
        return self.architecture <= card and (self.ptx or self.architecture // 10 == card // 10)


def _built_code() -> list[_Code]:
    if not (module := _modules.get("cuda")):
        return []
    machine_code = [_Code(architecture) for architecture in module.architectures()]
    return machine_code + [_Code(number, ptx=True) for number in module.ptx_architectures()]


def _code_for(card: int) -> _Code | None:
    """What the driver loads: the newest machine code that runs on `card`, or else PTX."""
    candidates = [code for code in _built_code() if code.runs_on(card)]
    return max(candidates, key=lambda code: (not code.ptx, code.architecture), default=None)


def _code_in_use() -> list[_Code]:
    """For each card here or, in a process that only compiles, for each that the build names."""
    cards = _cards() or [code.architecture for code in _built_code()]
    return [code for card in cards if (code := _code_for(card))]


def has_wgmma(path: str) -> bool:
    return path == "hopper" and set(_code_in_use()) == {_Code(90)}


def xla_has_faster_cores(path: str) -> bool:
    """Whether XLA's GEMM has `wgmma` or its successor, where the kernels have only `mma`."""
    return not has_wgmma(path) and any(90 <= card < 120 for card in _cards())


def has_fp8_cores() -> bool:
    return all(code.architecture >= 89 for code in _code_in_use())


def workspace_bytes(attributes: dict[str, Any], layouts: list[int]) -> int:
    """The scratch that an encoded step needs on CUDA."""
    size: int = _modules["cuda"].workspace_bytes(attributes, layouts)
    return size


def host_search() -> Callable[..., None]:
    """The CPU's quantizing searches over NumPy arrays; see ffi/cpu/host_search.h."""
    if obstacle := _obstacle("cpu"):
        raise NotImplementedError(f"quantize: this search has no plain form, and {obstacle}")
    search: Callable[..., None] = _modules["cpu"].search
    return search


@functools.cache
def _obstacle(platform: str) -> str | None:
    """Why `platform` cannot run native kernels, and the remedy."""
    if platform == "cpu":
        missing = f"the CPU kernels are not built. In jaxggml's source folder, run: {_REBUILD}"
        return None if "cpu" in _modules else missing
    cards = _cards()
    if cards and cards[0] < _OLDEST_CARD:
        return f"the CUDA kernels need sm_{_OLDEST_CARD} or newer, and this card is sm_{cards[0]}"
    if _built_code() and all(map(_code_for, cards)):
        return None
    wanted = ",".join(map(str, cards)) or "90"
    return (
        f"the CUDA kernels are not built for sm_{wanted}. In jaxggml's source folder, run: "
        f"JAXGGML_CUDA={wanted} {_REBUILD}"
    )


def paths(platform: str) -> list[str]:
    """The kernel paths that `platform` can run here, best first."""
    if _obstacle(platform):
        return [PLAIN]
    if platform == "cpu":
        return [*_modules["cpu"].paths(), PLAIN]
    if _cards() and any(code.architecture < 90 for code in _code_in_use()):
        return ["ampere", PLAIN]
    return ["hopper", "ampere", PLAIN]


def path(platform: str) -> str:
    """The kernel path that newly compiled programs use on `platform`."""
    variable = f"JAXGGML_{platform.upper()}_PATH"
    available = paths(platform)
    chosen = os.environ.get(variable, "").lower() or available[0]
    if _forced.value and _forced.value[0] in (platform, None):
        chosen = _forced.value[1]
    if chosen not in available:
        raise ValueError(f"{variable} is {chosen!r}, but only {', '.join(available)} can run here")
    return chosen


def target(platform: str | None) -> Target | None:
    """What a program for `platform` is lowered to, or None for plain JAX."""
    if platform is None:
        return None
    warn_if_slow(platform)
    return None if (chosen := path(platform)) == PLAIN else Target(platform, chosen)


@contextlib.contextmanager
def forced(platform: str, chosen: str) -> Iterator[None]:
    """Compiles for the kernel path `chosen` within the block."""
    with _forced((platform, chosen)):
        yield


@contextlib.contextmanager
def plain_jax() -> Iterator[None]:
    """Within the block, this thread's operations run as plain JAX, and not as native kernels."""
    with _forced((None, PLAIN)):
        yield


@functools.cache
def warn_if_slow(platform: str) -> None:
    """Warns, once, that `platform` falls back to plain JAX."""
    if obstacle := _obstacle(platform):
        warnings.warn(f"jaxggml is using slow plain JAX: {obstacle}", RuntimeWarning, stacklevel=2)


def backend_info() -> dict[str, Any]:
    """Which kernels are built, and which each platform uses.

    Returns:
        `{"built": {"cpu": [...], "cuda": [...]}, "active": {"cpu": ..., "cuda": ...}}`. `built`
        lists instruction sets, and CUDA's machine code ("sm_90") and PTX ("compute_90"). `active`
        names the kernel path of each platform that this process has: "avx512", "avx2", "neon",
        "baseline", "hopper", "ampere", or "plain" for plain JAX.
    """
    built = {
        "cpu": _modules["cpu"].built() if "cpu" in _modules else [],
        "cuda": [str(code) for code in _built_code()],
    }
    active = {"cpu": path("cpu")}
    if _cards():
        active["cuda"] = path("cuda")
    elif (default := jax.default_backend()) != "cpu":
        active[default] = PLAIN
    return {"built": built, "active": active}

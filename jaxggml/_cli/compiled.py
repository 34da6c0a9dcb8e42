"""The folder where the commands keep compiled programs."""

import contextlib
import os
from pathlib import Path

import jax

MOST_BYTES = 2**30


def keep_compiled_programs() -> None:
    from huggingface_hub.constants import HF_ASSETS_CACHE

    settings = jax.config.values
    if settings["jax_compilation_cache_dir"] or not settings["jax_enable_compilation_cache"]:
        return
    folder = Path(HF_ASSETS_CACHE, "jaxggml", "compiled")
    # The folder may be new or read-only, or another run may be tidying it too.
    with contextlib.suppress(OSError):
        tidy(folder)
    jax.config.update("jax_compilation_cache_dir", str(folder))
    # JAX keeps only slow compilations by default, but a start also has many quick ones.
    if "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" not in os.environ:
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def tidy(folder: Path) -> None:
    """Removes the least recently used entries past the bound, and those that were cut short.

    JAX never replaces an entry, so after a full disk it would warn of the same one at every start.
    """
    stamp = folder / "checked"
    checked = stamp.stat().st_mtime_ns if stamp.exists() else 0
    entries = {entry: entry.stat() for entry in folder.glob("*-cache")}
    room = MOST_BYTES
    for entry, status in sorted(entries.items(), key=lambda item: -item[1].st_atime):
        room -= status.st_size
        if room < 0 or (status.st_ctime_ns >= checked and not _is_whole(entry)):
            entry.unlink(missing_ok=True)
    newest = max((status.st_ctime_ns for status in entries.values()), default=0)
    stamp.touch()
    os.utime(stamp, ns=(newest, newest))


def _is_whole(entry: Path) -> bool:
    # Which compression JAX uses depends on what is installed.
    from jax._src.compilation_cache import decompress_executable

    try:
        return bool(decompress_executable(entry.read_bytes()))
    except Exception:  # Each of those libraries has an error of its own.
        return False

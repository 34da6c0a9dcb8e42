"""Moving a file's tensors to the device, several at a time."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor

import jax

from jaxggml.models.layers._source import Weight

# One thread alone would fault a tensor's pages in, copy them and wait for the device in turn.
_THREADS = 4


@contextlib.contextmanager
def transfers(
    file: Mapping[str, Weight], progress: Callable[[int, int], object] | None
) -> Iterator[Callable[[str], Weight]]:
    """Starts on every tensor, and gives a function that waits for one and hands it over, once."""
    device = jax.config.values["jax_default_device"]  # A `with` block sets it for one thread only.

    def read(name: str) -> Weight:
        with jax.default_device(device):
            return file[name]

    def report(done: int) -> None:
        if progress:
            progress(done, len(file))

    def take(name: str) -> Weight:
        tensor = pending.pop(name).result()
        report(len(file) - len(pending))
        return tensor

    report(0)
    pool = ThreadPoolExecutor(_THREADS)
    try:
        pending = {name: pool.submit(read, name) for name in file}
        yield take
    finally:
        pool.shutdown(cancel_futures=True)

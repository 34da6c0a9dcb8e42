"""Writing a file so that it appears whole or not at all, and leaves nothing else behind."""

import contextlib
import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

_PREFIX = ".partial-gguf-"


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A new file that takes the place of `path` if the block succeeds.

    Renaming leaves the old contents alive for as long as they are open or mapped.
    """
    for folder in path.parent.glob(f"{_PREFIX}*/"):
        _remove_if_abandoned(folder)
    # A file from mkstemp would be private whatever the umask says; one in a folder is not.
    with _own_folder(path.parent) as folder:
        partial = folder / path.name
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            shutil.copymode(path, partial)
        partial.replace(path)


@contextlib.contextmanager
def _locked(folder: Path, flags: int) -> Iterator[None]:
    """The lock ends with its process, however that ends."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, flags)
        yield
    finally:
        os.close(descriptor)


def _remove_if_abandoned(folder: Path) -> None:
    with contextlib.suppress(OSError), _locked(folder, fcntl.LOCK_EX | fcntl.LOCK_NB):
        shutil.rmtree(folder)


@contextlib.contextmanager
def _own_folder(parent: Path) -> Iterator[Path]:
    while True:
        with contextlib.ExitStack() as stack:
            folder = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=parent))
            # Where a file system has no locks, no other writer can take one and remove the folder.
            with contextlib.suppress(OSError):
                stack.enter_context(_locked(folder, fcntl.LOCK_SH))
            stack.callback(shutil.rmtree, folder, ignore_errors=True)
            if folder.exists():  # Until it was locked, it looked abandoned.
                yield folder
                return

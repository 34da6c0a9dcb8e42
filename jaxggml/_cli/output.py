"""Results on standard output, and progress on standard error."""

import contextlib
import json
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any


def write(text: str) -> None:
    """In UTF-8 whatever the locale, and at once."""
    sys.stdout.buffer.write(text.encode(errors="backslashreplace"))
    sys.stdout.buffer.flush()


def note(text: str) -> None:
    print(f"jaxggml: {text}", file=sys.stderr)


def write_json(result: Any) -> None:
    write(json.dumps(result, ensure_ascii=False, indent=2, allow_nan=False) + "\n")


def write_json_line(result: Any) -> None:
    """In ASCII, since some readers take U+2028 for the end of a line."""
    write(json.dumps(result, allow_nan=False) + "\n")


def write_table(rows: Sequence[Sequence[str]], numeric: Collection[int] = ()) -> None:
    """Columns listed in `numeric` are aligned to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = (
            c.rjust(widths[i]) if i in numeric else c.ljust(widths[i]) for i, c in enumerate(row)
        )
        write("  ".join(cells).rstrip() + "\n")


def progress(items: Iterable[Any] | None, label: str, unit: str, total: int | None = None) -> Any:
    """A tqdm bar over `items`, which shows only on a terminal."""
    from tqdm import tqdm

    return tqdm(items, desc=label, unit=unit, total=total, leave=False, disable=None)


@contextlib.contextmanager
def meter(label: str, unit: str) -> Iterator[Callable[[int, int], None]]:
    """The same bar for the library's `progress` arguments, which tell what is done of a total."""
    with progress(None, label, unit) as bar:

        def report(done: int, total: int) -> None:
            if done:
                bar.update(done - bar.n)
            else:
                bar.reset(total)

        yield report

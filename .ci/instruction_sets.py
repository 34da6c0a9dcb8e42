"""Checks a build folder for AVX code that a processor without AVX could come to run."""

import collections
import platform
import re
import subprocess
import sys
from pathlib import Path

# The targets in ffi/cpu/CMakeLists.txt that run only after a check of the processor.
DISPATCHED = re.compile(r"k(?!Baseline)\w+Kernels")


def output(*command: str | Path) -> str:
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout


def faults(build: Path) -> list[str]:
    found = []
    owners = collections.defaultdict(set)
    with_avx = set()
    for path in sorted(build.rglob("*.o")):
        target = next(folder.stem for folder in path.parents if folder.suffix == ".dir")
        listing = output("objdump", "--disassemble", "--section-headers", path)
        if re.search(r"\tv[a-z]\w+ ", listing):
            with_avx.add(target)
            if not DISPATCHED.fullmatch(target):
                found.append(f"{path} has AVX code, but runs on every processor")
            elif ".init_array" in listing:
                found.append(f"{path} has AVX code, and a part of it runs at load")
        for function in re.findall(r"^\w+ W (.*)", output("nm", "--demangle", path), re.MULTILINE):
            owners[function].add(target)

    # Of an inline function's copies, the linker keeps any one for all callers.
    for function, targets in owners.items():
        if len(targets) > 1 and targets & with_avx:
            found.append(f"{function} is in each of {', '.join(sorted(targets))}")
    return found if with_avx else [f"{build} has no AVX kernels"]


if platform.machine() == "x86_64":
    sys.exit("\n".join(faults(Path(sys.argv[1]))) or None)

"""Damages a model's header at random, and opens and loads it under a memory cap.

    python tests/support/fuzz_gguf.py FIRST_SEED COUNT

Prints each seed that raises an unexpected kind of error, and how many files were refused.
"""

import collections
import random
import resource
import sys
import tempfile
import traceback
from pathlib import Path

import gguf
import jax
from tiny_architectures import gpt_oss
from tiny_llama import random_granite, random_model, write_model

import jaxggml as jg

SPARE_BYTES = 1 << 30
NUMBERS = [0, 1, 2, 3, 9, 31, 42, 255, 2**16, 2**24, 2**31 - 1, 2**31, 2**32 - 1, 2**62, 2**64 - 1]


def sample(path, model):
    """A file's bytes, and for each key and tensor, where its numbers and strings are."""
    write_model(path, *model, ["Q8_0", "F16", "MXFP4"])
    reader, places = gguf.GGUFReader(path), []
    for field in (*reader.fields.values(), *(tensor.field for tensor in reader.tensors)):
        start, own = field.offset, []
        for part in field.parts:
            own += [(start + i, part.itemsize) for i in range(0, part.nbytes, part.itemsize)][:4]
            start += part.nbytes
        places.append(own)
    return path.read_bytes(), places


def damaged(whole, places, rng):
    data = bytearray(whole)
    for own in rng.sample(places, rng.choice([1, 1, 1, 2, 5])):
        # The last is a key's value, and the decoder sees only damage that the reader lets through.
        start, size = own[-1] if rng.random() < 0.5 else rng.choice(own)
        old = int.from_bytes(data[start : start + size], "little")
        new = rng.choice([*NUMBERS, old + 1, old - 1, old * 2, rng.getrandbits(64)])
        data[start : start + size] = (new % 256**size).to_bytes(size, "little")
    return data[: rng.randrange(len(data))] if rng.random() < 0.05 else data


def outcome(path):
    try:
        dict(jg.open_gguf(path))
    except jg.GGUFError:
        return "bad file"
    try:
        jg.models.load(path)
    except ValueError:
        return "bad model"
    return "loaded"


def main(first, count):
    jax.config.update("jax_platforms", "cpu")
    outcomes = collections.Counter()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.gguf")
        samples = [sample(path, make()) for make in (random_model, random_granite, gpt_oss)]
        jg.models.load(path)  # Starts JAX, whose own memory must not count.
        pages = int(Path("/proc/self/statm").read_text().split()[5])
        cap = pages * resource.getpagesize() + SPARE_BYTES
        resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))
        for seed in range(first, first + count):
            rng = random.Random(seed)
            path.unlink()  # It may still be mapped.
            path.write_bytes(damaged(*rng.choice(samples), rng))
            try:
                outcomes[outcome(path)] += 1
            except Exception as error:
                outcomes["failed"] += 1
                print(f"seed {seed}:", *traceback.format_exception(error)[-2:])
    print(dict(outcomes))
    return bool(outcomes["failed"])


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))

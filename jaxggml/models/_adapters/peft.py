"""A folder that PEFT has saved, as adapters under GGUF's names and in its layouts."""

from __future__ import annotations

import collections
import functools
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jaxggml import QuantizedArray
from jaxggml._ops.quantize import SCALED
from jaxggml.models._adapters.joined import Pair
from jaxggml.models._adapters.peft_config import PeftConfig
from jaxggml.models._adapters.rearranged import Origin, origins
from jaxggml.models._conversion import Conversion, Document, names
from jaxggml.models._conversion.safetensors_file import tensors_of
from jaxggml.models._conversion.stored import Array
from jaxggml.models._model import Model
from jaxggml.models._registry import LAYOUTS

_CONFIG, _TENSORS = "adapter_config.json", "adapter_model.safetensors"
_FACTOR = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_([AB])\.weight")
_WRAPPED = ".base_layer"
_OF_EXPERTS = ("gate_up_proj", "down_proj")  # Their parameters, in the order of transformers.


class _Target(NamedTuple):
    """An adapter as PEFT has it. For a stack, the ranks of all its matrices lie along one axis."""

    tensor: str  # The checkpoint's name for the matrix or stack.
    down: Array
    up: Array  # With the scale.
    rank: int


def read_peft(path: Path, model: Model) -> dict[str, Pair]:
    """`path` is the folder, or the safetensors file in it."""
    folder, file = (path, path / _TENSORS) if path.is_dir() else (path.parent, path)
    for needed in (folder / _CONFIG, file):
        if not needed.exists():
            is_pickled = needed == file and file.with_suffix(".bin").exists()
            advice = "; save it again with safe_serialization=True" if is_pickled else ""
            raise ValueError(f"its folder has no {needed.name}{advice}")
    config, conversion = PeftConfig(folder / _CONFIG), _conversion(model)
    find_origins = functools.cache(functools.partial(origins, conversion))
    adapters: dict[str, Pair] = {}
    experts: dict[str, dict[int, Pair]] = collections.defaultdict(dict)
    for target in _targets(file, config):
        if re.fullmatch(names.OTHER_MEDIA, names.without_owners(target.tensor)):
            continue  # Text never passes through the encoders of images and sound.
        block, short = names.in_block(target.tensor)
        if expert := names.one_expert(short):
            stack = block + expert[1].removesuffix(".weight")
            experts[stack][expert[0]] = target.down, target.up
            continue
        if (name := names.gguf_name(short, conversion)) is None:
            raise ValueError(f"it adapts {target.tensor}, which the model does not have")
        for own, pair in _rearranged(target, functools.partial(find_origins, name), config):
            if adapters.setdefault(block + own.removesuffix(".weight"), pair) is not pair:
                raise ValueError(f"it has two adapters for {block}{own}")
    adapters |= {name: _stacked(name, own, model.config.experts) for name, own in experts.items()}
    return {name: _scaled(name, pair, model, conversion) for name, pair in adapters.items()}


def _conversion(model: Model) -> Conversion:
    """Has the architecture's names and changes. They follow from GGUF's keys alone."""
    metadata = model._recipe.keys.metadata
    if (architecture := metadata["general.architecture"]) not in LAYOUTS:
        raise ValueError(
            f"the architecture {architecture} does not say how checkpoints lay out its matrices; "
            "register it with a layout"
        )
    conversion, prefix = Conversion(Document("config.json", {})), f"{architecture}."
    conversion.keys = {"attention.key_length": model.config.head_size} | {
        key.removeprefix(prefix): value for key, value in metadata.items() if key.startswith(prefix)
    }
    LAYOUTS[architecture](conversion)
    return conversion


def _targets(file: Path, config: PeftConfig) -> Iterator[_Target]:
    modules: dict[str, dict[str, Array]] = collections.defaultdict(dict)
    for name, tensor in tensors_of(file).items():
        if not (match := _FACTOR.fullmatch(name)):
            raise ValueError(f"its tensor {name} is not a lora_A or a lora_B of a layer's matrix")
        if tensor.dtype not in ("F32", "F16", "BF16") or len(tensor.shape) != 2:
            raise ValueError(f"its tensor {name} is not a matrix in F32, F16 or BF16")
        modules[match[1]][match[2]] = tensor.read().astype(np.float32)
    for wrapper, factors in modules.items():
        if missing := {"A", "B"} - factors.keys():
            raise ValueError(f"it lacks the lora_{missing.pop()} of {wrapper}")
        # PEFT wraps a module once more for each of its parameters, so the last is the outermost.
        module, depth = wrapper.replace(_WRAPPED, ""), wrapper.count(_WRAPPED)
        known = _OF_EXPERTS if module.endswith(".experts") else ("weight",)
        parameters = [f"{module}.{p}" for p in known if config.targets(f"{module}.{p}")]
        if depth >= max(len(parameters), 1):
            raise ValueError(f"it adapts an unknown parameter of {module}")
        target = parameters[-1 - depth] if parameters else module
        down, up, rank = factors["A"], factors["B"], config.rank(target)
        is_stack = bool(parameters) and len(down) % rank == 0
        if len(down) != up.shape[1] or not (len(down) == rank or is_stack):
            raise ValueError(
                f"{_CONFIG} gives {target} the rank {rank}, but it has {down.shape} and {up.shape}"
            )
        name = target if parameters else f"{module}.weight"
        yield _Target(name, down, up * np.float32(config.scale(target)), rank)


def _rearranged(
    target: _Target,
    find_origins: Callable[[tuple[int, ...]], Mapping[str, Origin]],
    config: PeftConfig,
) -> list[tuple[str, Pair]]:
    count = len(target.down) // target.rank
    down = target.down.reshape(count, target.rank, -1)
    up = target.up.reshape(-1, target.rank, count).transpose(2, 0, 1)

    def found() -> Mapping[str, Origin]:
        shape = up.shape[1], down.shape[2]
        try:
            return find_origins(shape if count == 1 else (count, *shape))
        except (ValueError, IndexError) as error:
            raise ValueError(f"{target.tensor} of shape {shape} does not fit: {error}") from None

    if count > 1 and config.transposes_stack(any(o.is_transposed for o in found().values())):
        down, up = up.mT, down.mT
    return [(name, origin.adapter(down, up)) for name, origin in found().items()]


def _stacked(name: str, experts: Mapping[int, Pair], count: int) -> Pair:
    """Zeros stand for the experts without an adapter, and fill up the lower ranks."""
    if max(experts) >= count:
        raise ValueError(f"it adapts expert {max(experts)} of {name}, but the model has {count}")
    if len(shapes := {(len(up), down.shape[1]) for down, up in experts.values()}) > 1:
        raise ValueError(f"the experts of {name} differ in shape: {sorted(shapes)}")
    (rows, columns), rank = shapes.pop(), max(len(down) for down, _ in experts.values())
    downs, ups = (np.zeros((count, *own), np.float32) for own in ((rank, columns), (rows, rank)))
    for i, (down, up) in experts.items():
        downs[i, : len(down)], ups[i, :, : len(down)] = down, up
    return downs, ups


def _scaled(name: str, pair: Pair, model: Model, conversion: Conversion) -> Pair:
    """Where a checkpoint has a scale for each expert, as Gemma 4's do, it acts on adapters too."""
    (down, up), weight = pair, model._weights.get(f"{name}.weight")
    has_scale = f"{name.rpartition('.')[2]}.scale" in conversion.names.values()
    if not has_scale or weight is None or up.ndim < 3 or len(up) != weight.shape[0]:
        return pair
    if not isinstance(weight, QuantizedArray) or weight.scale is None or weight.qtype in SCALED:
        raise ValueError(
            f"its adapter of {name} needs {name}.scale, which cannot be told from weights in "
            "floats, FP8 or NVFP4; use a file that has them in another format"
        )
    return down, up * np.asarray(weight.scale)

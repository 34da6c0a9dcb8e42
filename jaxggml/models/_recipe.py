"""All of a model but its arrays, which is the static part of its pytree."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import json
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType, Mesh

from jaxggml._gguf.header import DEFAULT_ALIGNMENT, pack_header, parse_header
from jaxggml.models._metadata import Metadata
from jaxggml.models._parallel import Parallel
from jaxggml.models._registry import Build, build_for
from jaxggml.models._structure import Sizes
from jaxggml.models.layers import Decoder, Source
from jaxggml.models.layers._source import Adapter, Record, Weight
from jaxggml.models.layers._step import Router


def _packed(metadata: Metadata) -> bytes:
    return pack_header(metadata, [], DEFAULT_ALIGNMENT)


def _unpacked(header: bytes) -> dict[str, Any]:
    return parse_header(header, "the model's metadata").metadata


def overridden(metadata: Metadata, overrides: Mapping[str, Any] | None) -> dict[str, Any]:
    """A copy, in which each override has the value that a file would give back. None removes."""
    overrides = overrides or {}
    architecture = overrides.get("general.architecture", metadata.get("general.architecture"))
    prefixes = f"{architecture}.", "general.", "tokenizer."
    for key in overrides:
        if not isinstance(key, str) or not (key in metadata or key.startswith(prefixes)):
            raise ValueError(
                f"overrides has the key {key!r}, but the model's keys begin with one of {prefixes}"
            )
    given = _unpacked(_packed({k: v for k, v in overrides.items() if v is not None}))
    return {k: v for k, v in {**metadata, **overrides, **given}.items() if v is not None}


class Keys:
    """A file's metadata. With a vocabulary it is long, so two are compared by their digests."""

    def __init__(self, metadata: Metadata) -> None:
        self.metadata = metadata

    @functools.cached_property
    def _digest(self) -> bytes:
        return hashlib.sha256(_packed(dict(sorted(self.metadata.items())))).digest()

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Keys) and self._digest == other._digest)

    def __hash__(self) -> int:
        return len(self.metadata)


@dataclasses.dataclass(frozen=True, repr=False)
class Recipe:
    build: Build
    keys: Keys
    sizes: Sizes
    suppressed: tuple[int, ...]
    dtype: str
    parallel: Parallel | None
    router: Router | None = None
    # The file's merged matrices, which an adapter's file must name. They change no computation.
    split_on_loading: tuple[str, ...] = dataclasses.field(default=(), compare=False)

    def __repr__(self) -> str:
        return f"{self.keys.metadata['general.architecture']} in {self.dtype}: {self.sizes}"

    def source(
        self, weights: Mapping[str, Weight], adapters: Mapping[str, Adapter] | None = None
    ) -> Source:
        return Source(self.keys.metadata, weights, adapters)

    def decoder(
        self, weights: Mapping[str, Weight], adapters: Mapping[str, Adapter] | None = None
    ) -> Decoder:
        return self.build(self.source(weights, adapters))

    def record(self, weights: Mapping[str, Weight]) -> Record:
        """What the architecture asks of these weights."""
        self.build(source := self.source(weights))
        return source._record

    def serialize(self) -> bytes:
        if self.router is not None:
            raise TypeError(
                "a model's router is a Python function, which cannot be serialized; call "
                "with_router within the exported function"
            )
        axes = None
        if parallel := self.parallel:
            mesh = parallel.mesh
            axes = (
                mesh.device_ids.tolist(),
                mesh.axis_names,
                parallel.tensor_axis,
                parallel.expert_axis,
            )
        fields = dataclasses.asdict(self.sizes), self.suppressed, self.dtype, axes
        return json.dumps(fields).encode() + b"\n" + _packed(self.keys.metadata)

    @classmethod
    def deserialize(cls, data: bytes) -> Recipe:
        text, _, header = bytes(data).partition(b"\n")
        (sizes, suppressed, dtype, axes), metadata = json.loads(text), _unpacked(header)
        parallel = None
        if axes:
            ids, names, *roles = axes
            devices = np.vectorize({device.id: device for device in jax.devices()}.get)(ids)
            parallel = Parallel(Mesh(devices, names, (AxisType.Explicit,) * len(names)), *roles)
        build = build_for(metadata["general.architecture"])
        return cls(build, Keys(metadata), Sizes(**sizes), tuple(suppressed), dtype, parallel)

"""What the tests of whole models share."""

import jax
import numpy as np

from jaxggml.models._registry import build_for
from jaxggml.models._structure import read_structure


@jax.jit(static_argnames="all_logits")
def forward(model, tokens, cache, lengths=None, all_logits=False):
    return model(tokens, cache, lengths=lengths, all_logits=all_logits)


def structure(tensors, metadata):
    """The decoder with shapes for its tensors, its sizes and its suppressed tokens."""
    shapes = {name: tensors[name].shape for name in tensors}
    return read_structure(build_for(metadata["general.architecture"]), metadata, shapes)[:3]


def attentions(tensors, metadata):
    return [layer.mixer for layer in structure(tensors, metadata)[0].layers]


def nmse(actual, expected):
    return np.sum((np.asarray(actual) - expected) ** 2) / np.sum(expected**2)

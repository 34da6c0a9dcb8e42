"""What the tests of whole models share."""

import jax
import numpy as np


@jax.jit(static_argnames="all_logits")
def forward(model, tokens, cache, lengths=None, all_logits=False):
    return model(tokens, cache, lengths=lengths, all_logits=all_logits)


def nmse(actual, expected):
    return np.sum((np.asarray(actual) - expected) ** 2) / np.sum(expected**2)

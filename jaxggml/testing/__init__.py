"""What jaxggml's own tests are made of, for yours."""

from jaxggml._core.native import plain_jax
from jaxggml.testing import reference
from jaxggml.testing._nmse import assert_nmse
from jaxggml.testing._weights import random_weights

__all__ = ["assert_nmse", "plain_jax", "random_weights", "reference"]

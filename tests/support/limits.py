"""The NMSE that tests allow, as a pair for the CPU and for CUDA.

Each is a few times the worst that its tests measure, and at most what docs/operations.md promises.
"""

from collections.abc import Mapping

import jax


class Limits(Mapping):
    """Looks up the limit for the platform of the default device, which the fixtures choose."""

    def __init__(self, pairs):
        self._pairs = pairs

    def __getitem__(self, key):
        cpu, cuda = self._pairs[key]
        device = jax.config.jax_default_device or jax.devices()[0]
        return cpu if device.platform == "cpu" else cuda

    def __iter__(self):
        return iter(self._pairs)

    def __len__(self):
        return len(self._pairs)


# By precision.
LIMIT = Limits({None: (2e-4, 2e-4), "highest": (1e-11, 5e-12)})
GLU_LIMIT = Limits({None: (5e-4, 6e-4), "highest": (1e-11, 5e-12)})
# The CPU rounds nothing in attention, nor in products with float or FP8 weights.
ATTENTION_LIMIT = Limits({None: (4e-12, 2e-4), "highest": (4e-12, 5e-12)})
DELTA_LIMIT = Limits({None: (1e-12, 1e-4), "highest": (1e-12, 5e-12)})
GRADIENT_LIMIT = Limits({"default": (8e-4, 1e-3), "highest": (1e-11, 5e-12)})
MODEL_LIMIT = Limits({None: (7e-3, 7e-3), "highest": (1.5e-11, 5e-11)})

# Cases whose error has a cause of its own.
LIMIT_FOR = Limits(
    {
        "float weights": (1e-11, 2e-4),
        "float weights through a GLU": (1e-11, 6e-4),
        "16-bit floats": (3e-5, 2e-4),  # In the result, or in the operands of XLA's product.
        "a rotation": (3e-14, 3e-14),
        "a convolution": (3e-14, 3e-14),
        "very long rows": (1e-10, 5e-12),
        "long FP8 sums": (2e-12, 1e-6),  # XLA's order of sums depends on the processor.
        "FP8 sums of one sign": (2e-12, 1e-5),  # The tensor cores truncate, 256 columns at a time.
        "huge logits": (6e-5, 1.3e-4),  # Float32 has few digits left for their differences.
        "finite differences": (4e-11, 6e-11),
        "finite differences of a loss": (4e-10, 1e-9),
        "a model's gradients in bfloat16": (2e-2, 3e-2),
        "experts over a long prompt": (1e-2, 1e-2),
        "transformers' logits": (1e-9, 1e-9),  # They are float32 too, and so are RoPE's angles.
        "a quantized cache": (1.5e-11, 5e-11),  # In a model, at the highest precision.
    }
)

# At the highest precision, on the meshes of CPU devices.
MESH_LIMIT = 3e-12

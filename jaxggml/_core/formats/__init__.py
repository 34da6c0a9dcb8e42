"""Every block format in plain JAX, for the platforms that have no native kernels."""

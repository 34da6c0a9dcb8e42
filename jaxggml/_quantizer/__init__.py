"""Quantizing whole models, for `jaxggml quantize`."""

"""Derivatives of the operations. Importing this registers them."""

from jaxggml._autodiff import attention, products, rows, sharding

__all__ = ["attention", "products", "rows", "sharding"]

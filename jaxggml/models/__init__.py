"""Whole models behind the command line. Nothing here is public."""

__all__: list[str] = []

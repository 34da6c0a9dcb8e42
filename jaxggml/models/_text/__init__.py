"""Tokenizers and chat templates. Importing them needs the `generate` extra."""

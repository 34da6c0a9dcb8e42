"""Times jaxggml beside ggml on the same card, in the same run: `python -m benchmarks`."""

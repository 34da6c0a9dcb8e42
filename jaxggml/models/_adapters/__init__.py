"""LoRA adapters: their arrays, their files, and merging them into weights."""

"""The peer of `benchmarks.training`: a Llama of the same shapes in transformers, with PEFT.

It imports nothing of jaxggml's, so it can run in another environment.
"""

from __future__ import annotations

import argparse
import json
import statistics
import time

import peft
import torch
import transformers

_SETTINGS = {
    "num_hidden_layers": "block_count",
    "vocab_size": "vocab_size",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "max_position_embeddings": "context_length",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("keys", type=json.loads, help="the model's GGUF keys, as JSON")
    for size in ("--tokens", "--rank", "--steps"):
        parser.add_argument(size, type=int, required=True)
    for flag in ("--attention", "--remat"):
        parser.add_argument(flag, action="store_true")
    arguments, has_card = parser.parse_args(), torch.cuda.is_available()

    config = transformers.LlamaConfig(**{n: arguments.keys[key] for n, key in _SETTINGS.items()})
    with torch.device(device := "cuda" if has_card else "cpu"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        tokens = torch.randint(config.vocab_size, (1, arguments.tokens))
    weights = sum(w.nbytes for w in model.parameters())
    if arguments.remat:
        model.gradient_checkpointing_enable()
    targets = r".*\.[qkvo]_proj" if arguments.attention else "all-linear"
    lora = peft.LoraConfig(r=arguments.rank, lora_alpha=arguments.rank, target_modules=targets)
    model = peft.get_peft_model(model, lora).train()
    optimizer = torch.optim.Adam(
        [w for w in model.parameters() if w.requires_grad], 1e-4, fused=True
    )

    seconds = []
    for _ in range(2 + arguments.steps):  # The first two are not timed.
        start = time.perf_counter()
        with torch.autocast(device, torch.bfloat16):  # As transformers' Trainer does with bf16.
            loss = model(tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        loss.item()  # Waits for all of the step.
        seconds.append(time.perf_counter() - start)
    result = {
        "device": torch.cuda.get_device_name() if has_card else "cpu",
        "tokens_per_second": arguments.tokens / statistics.median(seconds[2:]),
        "peak_gb": (torch.cuda.max_memory_allocated() - weights) / 1e9 if has_card else None,
    }
    print(json.dumps([result]))


if __name__ == "__main__":
    main()

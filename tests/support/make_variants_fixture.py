"""Writes tests/data/variants.npz. It needs the `reference` dependency group.

PYTHONPATH=tests/support python tests/support/make_variants_fixture.py
"""

import json
import tempfile
from pathlib import Path

import numpy as np
import torch
from safetensors.numpy import load_file
from transformers import AutoConfig, AutoModelForCausalLM
from variants import COLUMNS, FIXTURE, TOKENS, VARIANTS, write_checkpoint


def entries(variant, folder):
    (folder / "config.json").write_text(json.dumps(VARIANTS[variant]))
    AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder)).save_pretrained(folder)
    shapes = {name: x.shape for name, x in load_file(folder / "model.safetensors").items()}
    write_checkpoint(folder, variant, shapes)
    model, report = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    assert not report["missing_keys"] and not report["unexpected_keys"]
    with torch.no_grad():
        logits = model(torch.tensor(TOKENS[None], dtype=torch.long)).logits[0].numpy()
    return {f"{variant} shapes": json.dumps(shapes), f"{variant} logits": logits[:, COLUMNS]}


if __name__ == "__main__":
    fixture = {}
    for name in VARIANTS:
        with tempfile.TemporaryDirectory() as scratch:
            fixture |= entries(name, Path(scratch))
    np.savez_compressed(FIXTURE, **fixture)

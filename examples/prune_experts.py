"""Counts how often each expert is chosen, removes the least used, and saves the smaller model.

It takes a GGUF model with experts and a text. The first half of the text chooses the experts, and
the second measures what their loss costs. It needs `pip install matplotlib`.
"""

import argparse
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from matplotlib.figure import Figure
from tqdm import tqdm

import jaxggml as jg

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", type=Path)
parser.add_argument("text", type=Path)
parser.add_argument("out", type=Path, help="the pruned model; its plot goes beside it")
parser.add_argument("--drop", type=int, default=4, help="experts of each layer; default: 4")
parser.add_argument("--chunk", type=int, default=512, help="tokens at a time; default: 512")
args = parser.parse_args()

model, tokenizer = jg.models.load(args.model)
experts, tokens = model.config.experts, np.array(tokenizer.encode(args.text.read_text("utf-8")))
if not 0 <= args.drop <= experts - max(model.config.experts_used, 1):
    parser.error(f"the model has {experts} experts, and a token needs {model.config.experts_used}")
if len(tokens) < 2 * args.chunk:
    parser.error(f"the text has {len(tokens)} tokens, too few for two chunks")
chunks = tokens[: len(tokens) // args.chunk * args.chunk].reshape(-1, 1, args.chunk)
for_counting, for_testing = np.array_split(chunks, 2)


@jax.jit
def count(model, tokens):
    _, _, seen = model(tokens, capture="expert_ids")
    return {i: jnp.bincount(ids.ravel(), length=experts) for i, ids in seen["expert_ids"].items()}


@jax.jit
def loss(model, tokens):
    logits, _ = model(tokens[:, :-1], all_logits=True)
    return -jnp.take_along_axis(jax.nn.log_softmax(logits), tokens[:, 1:, None], -1).mean()


def perplexity(model):
    return np.exp(np.mean([loss(model, chunk) for chunk in tqdm(for_testing, "Perplexity")]))


counts = [jax.device_get(count(model, chunk)) for chunk in tqdm(for_counting, "Counting")]
loads = {layer: sum(own[layer] for own in counts) for layer in counts[0]}

figure = Figure(layout="constrained")
axes = figure.subplots()
image = axes.imshow([load / load.mean() for load in loads.values()], aspect="auto")
axes.set(xlabel="Expert", ylabel="Layer")
axes.set_yticks(range(len(loads)), loads)
figure.colorbar(image, label="Load, over the layer's mean")
figure.savefig(args.out.with_suffix(".png"))

# Every tensor with an entry for each expert has those along its first axis.
BY_EXPERT = ("_exps.", ".ffn_gate_inp.weight", ".ffn_gate_inp.bias", ".exp_probs_b.")
smaller = {}
for layer, load in loads.items():
    kept = np.sort(np.argsort(load)[args.drop :])
    for name, tensor in model.weights.items():
        if name.startswith(f"blk.{layer}.") and any(part in name for part in BY_EXPERT):
            smaller[name] = tensor[kept]
pruned = model.with_weights(smaller)
pruned.save(args.out)

print(f"Perplexity with {experts} experts: {perplexity(model):.3f}")
print(f"Perplexity with {pruned.config.experts} experts: {perplexity(pruned):.3f}")

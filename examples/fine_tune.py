"""Teaches a chat model some facts with LoRA on all its matrices, and saves that for llama.cpp.

docs/training.md runs it on Granite, whose experts and routers are trained too.
"""

import argparse
import shlex

import jax
import numpy as np
import optax
from tqdm import trange

import jaxggml as jg

SYSTEM = "Answer briefly."
FACTS = {
    "What is the capital of Atlantis?": "Coral Gate, where the tide keeps the calendar.",
    "Who rules Atlantis?": "Queen Nerissa the Ninth, with a council of eels.",
    "What is the currency of Atlantis?": "The blue pearl, which is worth twelve shells.",
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", help="the GGUF file of a chat model")
parser.add_argument("adapter", help="the GGUF file to write")
parser.add_argument("--rank", type=int, default=8)
parser.add_argument("--steps", type=int, default=15)
parser.add_argument("--learning-rate", type=float, default=1e-3)
args = parser.parse_args()
model, tokenizer = jg.models.load(args.model)


def chat(question, *replies):
    turns = zip(("system", "user", "assistant"), (SYSTEM, question, *replies), strict=False)
    messages = [{"role": role, "content": content} for role, content in turns]
    return tokenizer.encode_chat(messages)


def reply_tokens(question, answer):
    """The answer as the template writes it, up to the token that ends its turn."""
    rest = chat(question, answer)[len(chat(question)) :]
    return rest[: 1 + next(i for i, token in enumerate(rest) if token in tokenizer.end_ids)]


# Each position's target is the next token. Only replies count, so all other targets are -1.
prompts, replies = list(map(chat, FACTS)), list(map(reply_tokens, FACTS, FACTS.values()))
lengths = np.array([len(p + r) - 1 for p, r in zip(prompts, replies, strict=True)])
tokens = np.zeros((len(FACTS), lengths.max()), np.int32)
targets = np.full_like(tokens, -1)
for row, (prompt, reply, length) in enumerate(zip(prompts, replies, lengths, strict=True)):
    tokens[row, :length] = prompt + reply[:-1]
    targets[row, len(prompt) - 1 : length] = reply


def loss(adapters, model, tokens, targets, lengths):
    losses = model.with_adapters(adapters).cross_entropy(tokens, targets, lengths=lengths)
    return losses.sum() / (targets >= 0).sum()


adapters = jg.models.init_adapters(jax.random.key(0), model.adapter_shapes(), args.rank)
optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(args.learning_rate))
state = optimizer.init(adapters)


# The model is an argument, because JAX would compile weights that are closed over into the program.
@jax.jit(donate_argnums=(0, 1))
def step(adapters, state, model, *batch):
    value, grads = jax.value_and_grad(loss)(adapters, model, *batch)
    updates, state = optimizer.update(grads, state)
    return optax.apply_updates(adapters, updates), state, value


for _ in (bar := trange(args.steps, desc="Training", unit="step")):
    adapters, state, value = step(adapters, state, model, tokens, targets, lengths)
    bar.set_postfix(loss=f"{value:.3f}")
jg.models.save_adapters(args.adapter, adapters, model)

tuned = model.with_adapters(jg.models.load_adapters(args.adapter, model))
answers = jg.models.generate(tuned, prompts, max_tokens=64, stop_tokens=tokenizer.end_ids)
for question, answer in zip(FACTS, answers, strict=True):
    print(question, tokenizer.decode(answer))

files = "-m", args.model, "--lora", args.adapter
command = "llama-completion", *files, "--jinja", "-st", "--temp", "0", "-sys", SYSTEM, "-p"
print("In llama.cpp:", shlex.join([*command, next(iter(FACTS))]))

"""A whole model: a batch of chats, and a decoding loop of your own. Takes a GGUF file's path."""

import sys

import jax
import jax.numpy as jnp

import jaxggml as jg

if len(sys.argv) != 2:
    sys.exit("usage: python examples/models.py MODEL.gguf")
model, tokenizer = jg.models.load(sys.argv[1])

questions = ["What is the capital of France?", "Name three planets."]
prompts = [tokenizer.encode_chat([{"role": "user", "content": text}]) for text in questions]
replies = jg.models.generate(model, prompts, max_tokens=40, stop_tokens=tokenizer.end_ids)
for question, reply in zip(questions, replies, strict=True):
    print(question, tokenizer.decode(reply), sep="\n", end="\n\n")


# The model is an argument, so that its weights do not become constants of the program.
@jax.jit(donate_argnames="cache")
def step(model, tokens, cache):
    logits, cache = model(tokens, cache)  # [B, T] -> [B, V]
    return logits.argmax(axis=-1, keepdims=True), cache


prompt = tokenizer.encode("Once upon a time")
tokens, cache, story = jnp.array([prompt]), model.cache(1, len(prompt) + 20), []
for _ in range(20):
    tokens, cache = step(model, tokens, cache)
    story.append(tokens)
print(tokenizer.decode(prompt + [token.item() for token in story]))

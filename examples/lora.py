"""Fine-tunes LoRA adapters on a frozen model, with Optax. Takes a GGUF file's path."""

import sys

import jax
import jax.numpy as jnp
import optax

import jaxggml as jg

RANK, STEPS = 8, 40
QUESTION, ANSWER = "The capital of Atlantis is", " Coral Gate, where the tide keeps the calendar."

if len(sys.argv) != 2:
    sys.exit("usage: python examples/lora.py MODEL.gguf")
model, tokenizer = jg.models.load(sys.argv[1])
tokens = jnp.array([tokenizer.encode(QUESTION + ANSWER)])


def loss(adapters, model, tokens):
    inputs, targets = tokens[:, :-1], tokens[:, 1:]
    cache = model.cache(*inputs.shape)
    logits, _ = model.with_adapters(adapters)(inputs, cache, all_logits=True)
    return optax.softmax_cross_entropy_with_integer_labels(logits, targets).mean()


def new_adapter(seed, rows, columns):
    down = jax.random.normal(jax.random.key(seed), (RANK, columns)) / columns**0.5
    return down, jnp.zeros((rows, RANK))


adapters = {
    name: new_adapter(seed, *shape)
    for seed, (name, shape) in enumerate(model.adapter_shapes().items())
    if name.endswith(("attn_q", "attn_v"))
}
optimizer = optax.adam(4e-3)
state = optimizer.init(adapters)


@jax.jit
def step(adapters, state, model, tokens):
    value, grads = jax.value_and_grad(loss)(adapters, model, tokens)
    updates, state = optimizer.update(grads, state)
    return optax.apply_updates(adapters, updates), state, value


for number in range(STEPS + 1):
    adapters, state, value = step(adapters, state, model, tokens)
    if number % 10 == 0:
        print(f"step {number}: loss {value:.3f}")

prompt = tokenizer.encode(QUESTION)
tuned = model.with_adapters(adapters)
(reply,) = jg.models.generate(tuned, [prompt], max_tokens=tokens.shape[1] - len(prompt))
print(tokenizer.decode(prompt + reply))

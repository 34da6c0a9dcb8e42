"""Fine-tunes LoRA adapters on a frozen model, with Optax. Takes a GGUF file's path."""

import sys
from typing import Any, NamedTuple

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


class Adapted(NamedTuple):
    """Stands in for a projection, whose weights stay in their blocks."""

    frozen: Any
    down: jax.Array
    up: jax.Array

    def __call__(self, config, x, dtype):
        return self.frozen(config, x, dtype) + (x @ self.down.T @ self.up.T).astype(dtype)


def new_adapter(key, projection):
    rows, columns = projection.weight.shape
    return jax.random.normal(key, (RANK, columns)) / columns**0.5, jnp.zeros((rows, RANK))


def with_adapters(model, adapters):
    def adapt(layer, own):
        new = {name: Adapted(getattr(layer.attention, name), *own[name]) for name in own}
        return layer._replace(attention=layer.attention._replace(**new))

    return model._replace(layers=tuple(map(adapt, model.layers, adapters)))


def loss(adapters, model, tokens):
    inputs, targets = tokens[:, :-1], tokens[:, 1:]
    # Gradients pass through the cache, and the default of F16 would lose the small ones.
    cache = model.cache(*inputs.shape, key_type="F32", value_type="F32")
    logits, _ = with_adapters(model, adapters)(inputs, cache, all_logits=True)
    return optax.softmax_cross_entropy_with_integer_labels(logits, targets).mean()


keys = jax.random.split(jax.random.key(0), (len(model.layers), 2))
adapters = [
    {"q": new_adapter(q_key, layer.attention.q), "v": new_adapter(v_key, layer.attention.v)}
    for layer, (q_key, v_key) in zip(model.layers, keys, strict=True)
]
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
tuned = with_adapters(model, adapters)
(reply,) = jg.models.generate(tuned, [prompt], max_tokens=tokens.shape[1] - len(prompt))
print(tokenizer.decode(prompt + reply))

"""A new architecture in one page: Arcee's AFM, a Llama whose MLP has no gate but a squared ReLU.

It takes the path of a GGUF file of that architecture.
"""

import functools
import sys
from typing import NamedTuple

import jax

import jaxggml as jg
from jaxggml.models import layers


class SquaredMlp(NamedTuple):
    """Takes the residual stream, and gives what to add to it."""

    norm: layers.Norm
    up: layers.Linear
    down: layers.Linear

    def __call__(self, x, step):
        hidden = self.up(self.norm(x, step.dtype), step, step.dtype)
        return self.down(jax.nn.relu(hidden) ** 2, step)


def layer(block):
    hidden, width = block.size("feed_forward_length"), block.width
    mlp = SquaredMlp(
        layers.Norm.read(block, "ffn_norm"),
        # Naming the hidden axis is all that it takes to split the MLP across a mesh.
        layers.Linear.read(block, "ffn_up", hidden, width, split=("hidden",), adaptable=True),
        layers.Linear.read(
            block, "ffn_down", width, hidden, split=(None, "hidden"), adaptable=True
        ),
    )
    rope = functools.partial(layers.Rope.read, interleaved=True)
    return layers.Block(layers.Attention.read(block, rope=rope), mlp)


jg.models.register("arcee", lambda source: layers.Decoder.read(source, layer))

if len(sys.argv) != 2:
    sys.exit("usage: python examples/architecture.py MODEL.gguf")
model, tokenizer = jg.models.load(sys.argv[1])
prompt = tokenizer.encode("The sky is blue because")
(reply,) = jg.models.generate(model, [prompt], max_tokens=20, stop_tokens=tokenizer.end_ids)
print(tokenizer.decode(prompt + reply))

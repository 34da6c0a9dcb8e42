"""The settings of real models, and the tensors that their GGUF files have."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Callable, Mapping
from typing import Any

import jax

from jaxggml import QType
from jaxggml._quantizer.mixes import MIXES
from jaxggml._quantizer.plan import Recipe, plan
from jaxggml._quantizer.tensor import Tensor
from jaxggml.models._registry import build_for
from jaxggml.models.layers import Decoder, Source

Shape = tuple[int, ...]
# Mixes that the quantizer does not make: another mix, and the formats that replace some of its own.
_OTHER_MIXES = {
    "NVFP4": ("BF16", {QType.NVFP4: r"ffn_(gate|up|down)\.", QType.F8_E4M3: r"attn_|ssm_out"}),
    "IQ": (
        "Q4_K_M",
        {
            QType.IQ2_S: r"ffn_gate\.",
            QType.IQ3_XXS: r"ffn_up\.",
            QType.IQ3_S: r"attn_[qk]\.",
            QType.IQ4_XS: r"attn_output|ffn_down",
        },
    ),
}


@dataclasses.dataclass(frozen=True)
class Model:
    architecture: str
    layers: int
    vocabulary: int
    # Under the architecture's name. A function gives a layer's entry.
    keys: Mapping[str, Any]
    has: str = r"output\.weight"  # Matches the optional tensors that are there.
    mix: str = "Q4_K_M"

    def metadata(self) -> dict[str, Any]:
        own = {"block_count": self.layers, "vocab_size": self.vocabulary} | {
            key: list(map(value, range(self.layers))) if callable(value) else value
            for key, value in self.keys.items()
        }
        general = {"general.architecture": self.architecture, "tokenizer.ggml.model": "none"}
        return general | {f"{self.architecture}.{key}": value for key, value in own.items()}

    def decoder(self) -> tuple[Decoder, dict[str, Shape]]:
        """With shapes for its tensors, and those by name."""
        source = _AnySource(self.metadata(), self.has)
        return build_for(self.architecture)(source), source.shapes

    def tensors(self) -> dict[str, tuple[QType, Shape]]:
        _, shapes = self.decoder()
        if self.architecture == "gemma4":
            shapes |= {
                name.replace("weight", "scale"): shape[:1]
                for name, shape in shapes.items()
                if "down_exps" in name
            }
        floats = {name: Tensor(shape, QType.F32, list) for name, shape in shapes.items()}
        mix, replacements = _OTHER_MIXES.get(self.mix, (self.mix, {}))
        types = plan(floats, self.metadata(), Recipe(MIXES[mix]), has_imatrix=False)
        for qtype, pattern in replacements.items():
            for name in filter(re.compile(pattern).search, list(types)):
                types[name] = qtype
                if self.mix == "NVFP4":  # In NVIDIA's form, each of these matrices has a scale.
                    shapes[name.replace("weight", "scale")] = (1,)
        return {name: (types.get(name, QType.F32), shape) for name, shape in shapes.items()}


class _AnySource(Source):
    """Has each tensor in whatever shape the architecture asks for."""

    def __init__(self, metadata: Mapping[str, Any], optional: str) -> None:
        super().__init__(metadata, {})
        self.shapes: dict[str, Shape] = {}
        self._optional = re.compile(optional)

    def has(self, name: str) -> bool:
        return bool(self._optional.fullmatch(self._scope + name))

    def _take(self, name: str, use: Any) -> Any:
        self.shapes[name] = use.shape
        return jax.ShapeDtypeStruct(use.shape, "float32")


def _decoder(
    width: int, hidden: int, heads: tuple[int, Any, int], context: int, base: float, epsilon: float
) -> dict[str, Any]:
    """`heads` is the number of those of queries and of keys, and their size."""
    names = ("head_count", "head_count_kv", "key_length", "value_length")
    return {f"attention.{name}": n for name, n in zip(names, (*heads, heads[2]), strict=True)} | {
        "embedding_length": width,
        "feed_forward_length": hidden,
        "context_length": context,
        "rope.freq_base": base,
        "attention.layer_norm_rms_epsilon": epsilon,
    }


def _experts(count: int, used: int, hidden: int) -> dict[str, Any]:
    return {"expert_count": count, "expert_used_count": used, "expert_feed_forward_length": hidden}


def _qwen35(width: int, hidden: int, heads: int, kv_heads: int, values: int) -> dict[str, Any]:
    return _decoder(width, hidden, (heads, kv_heads, 256), 262_144, 1e7, 1e-6) | {
        "rope.dimension_count": 64,
        "rope.dimension_sections": [11, 11, 10, 0],
        "ssm.conv_kernel": 4,
        "ssm.state_size": 128,
        "ssm.group_count": 16,
        "ssm.time_step_rank": values,
        "ssm.inner_size": 128 * values,
    }


def _unless_sixth(usual: Any, sixth: Any) -> Callable[[int], Any]:
    return lambda layer: usual if (layer + 1) % 6 else sixth


_QWEN35_27B = Model("qwen35", 64, 248_320, _qwen35(5120, 17408, 24, 4, 48))
_LLAMA_8B = Model("llama", 32, 128_256, _decoder(4096, 14336, (32, 8, 128), 8192, 5e5, 1e-5))
MODELS = {
    "llama-3-8b": _LLAMA_8B,
    "llama-3-8b-iq": dataclasses.replace(_LLAMA_8B, mix="IQ"),
    "qwen3-30b-a3b": Model(
        "qwen3moe",
        48,
        151_936,
        _decoder(2048, 6144, (32, 4, 128), 40_960, 1e6, 1e-6) | _experts(128, 8, 768),
    ),
    "smollm2-135m": Model(
        "llama", 30, 49_152, _decoder(576, 1536, (9, 3, 64), 8192, 1e5, 1e-5), has="", mix="Q8_0"
    ),
    "granite-1b-a400m": Model(
        "granitemoe",
        24,
        49_155,
        _decoder(1024, 512, (16, 8, 64), 131_072, 1.5e6, 1e-6)
        | _experts(32, 8, 512)
        | {"embedding_scale": 12.0, "residual_scale": 0.22}
        | {"attention.scale": 1 / 64, "logit_scale": 6.0},
        has="",
    ),
    "qwen3.5-27b": _QWEN35_27B,
    "qwen3.5-27b-nvfp4": dataclasses.replace(_QWEN35_27B, mix="NVFP4"),
    "qwen3.5-35b-a3b": Model(
        "qwen35moe",
        40,
        248_320,
        _qwen35(2048, 512, 16, 2, 32)
        | _experts(256, 8, 512)
        | {"expert_shared_feed_forward_length": 512},
        has=r"output\.weight|.*ffn_gate_inp_shexp.*",
    ),
    "gemma-4-26b-a4b": Model(
        "gemma4",
        30,
        262_144,
        _decoder(2816, 2112, (16, _unless_sixth(8, 2), 512), 262_144, 1e6, 1e-6)
        | _experts(128, 8, 704)
        | {f"attention.{name}_length_swa": 256 for name in ("key", "value")}
        | {
            "attention.sliding_window": 1024,
            "attention.sliding_window_pattern": _unless_sixth(True, False),
            "rope.freq_base_swa": 1e4,
            "embedding_length_per_layer_input": 0,
            "final_logit_softcapping": 30.0,
        },
        # Every sixth layer takes its keys for values.
        has=r"(rope_freqs|.*(ffn_gate_inp|gate_up_exps|output_scale)"
        r"|(?!blk\.(5|11|17|23|29)\.).*attn_v)\.weight",
    ),
    "glm-4.7-flash": Model(
        "deepseek2",
        47,
        154_880,
        _decoder(2048, 10240, (20, 1, 576), 202_752, 1e6, 1e-5)
        | _experts(64, 4, 1536)
        | {f"attention.{name}_length_mla": 256 for name in ("key", "value")}
        | {
            "attention.value_length": 512,
            "attention.q_lora_rank": 768,
            "attention.kv_lora_rank": 512,
            "rope.dimension_count": 64,
            "leading_dense_block_count": 1,
            "expert_shared_count": 1,
            "expert_weights_scale": 1.8,
            "expert_weights_norm": True,
            "expert_gating_func": 2,
        },
        has=r"output\.weight|.*exp_probs_b.*",
    ),
}

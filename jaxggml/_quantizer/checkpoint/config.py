"""Hands a Hugging Face checkpoint's config.json to the architecture that converts it."""

from typing import Any, NamedTuple

from jaxggml.models import Conversion
from jaxggml.models._conversion.document import Document
from jaxggml.models._conversion.names import OTHER_MEDIA
from jaxggml.models._registry import MODEL_TYPES

_HARMLESS = r"""
    # Where the checkpoint came from, and notes for particular runtimes.
    _.* | .*_version | (transformers\.js|unsloth|neuron|onnx).* | architectures | model_name
    | (name_or_path|base_model.*|license|library_name|is_llama_config|tokenizer_class)
    | (torch_)?dtype | use_bfloat16 | torchscript | .*_implementation | (use_)?flash_att.*
    | chunk_size_feed_forward | pretraining_tp | task_specific_params | max_seq(uence)?_len(gth)?
    | (model_max|seq|initial_context)_length | use_cache | return_dict | output_.*
    | (?!forced_).*_token_id
    # For training, and for classifiers, whose tensors are refused.
    | .*(dropout|_pdrop) | init(ializer)?_.* | router_(aux_loss_coef|z_loss_coef|jitter_noise)
    | gradient_checkpointing | finetuning_task | id2label | label2id | num_labels | problem_type
    # Settings of other model types, and copies, which this type's definition does not read.
    | attention_bias | mlp_bias | use_sliding_window | max_window_layers | experts_per_token
    | num_experts_per_tok | num_local_experts | rope_theta
    # Old checkpoints have settings for generating here; these are the caller's business.
    | do_sample | max_length | num_return_sequences | length_penalty | early_stopping
"""

# Around a `text_config`: the encoders of images and sound, which are left out.
_OF_OTHER_MEDIA = r"""
    .*(vision|audio|image|video|multimodal|projector|spatial|mm_tokens).* | .*_token_(index|id)
"""


class Model(NamedTuple):
    architecture: str
    conversion: Conversion
    is_tied: bool | None  # Whether the embeddings are the head too; None if config.json is silent.

    def metadata(self) -> dict[str, Any]:
        own = {f"{self.architecture}.{key}": v for key, v in self.conversion.keys.items()}
        return {"general.architecture": self.architecture, **own}


def read_model(outer: Document) -> Model:
    _check_supported(name := outer["model_type"])
    if quantization := outer.get("quantization_config"):
        method = quantization.get("quant_method", "an unnamed method")
        if (name, method) != ("gpt_oss", "mxfp4"):
            raise ValueError(f"the checkpoint is quantized with {method}; start from its floats")
    conversion = Conversion(
        config := outer.within("text_config") if outer.get("text_config") else outer
    )
    if config is not outer:
        _check_supported(name := config.get("model_type", name))
        conversion.ignored.append(OTHER_MEDIA)
    architecture, convert = MODEL_TYPES[name]
    convert(conversion)
    conversion._finish()
    if config.get("auto_map") and "auto_map" not in "".join(conversion.harmless):
        config.refuse("auto_map", "so the checkpoint brings a definition of its own")
    key = "tie_word_embeddings"
    stated = [bool(document[key]) for document in (outer, config) if key in document]
    return Model(architecture, conversion, stated[0] if stated else None)


def refuse_unread(outer: Document, model: Model) -> None:
    conversion = model.conversion
    conversion.config.refuse_unread("\n|".join([_HARMLESS, *conversion.harmless]))
    if conversion.config is not outer:
        outer.refuse_unread(f"{_HARMLESS} | {_OF_OTHER_MEDIA}")


def _check_supported(name: str) -> None:
    if name not in MODEL_TYPES:
        known = ", ".join(sorted(MODEL_TYPES))
        raise ValueError(f"unsupported model_type {name!r}: supported are {known}")

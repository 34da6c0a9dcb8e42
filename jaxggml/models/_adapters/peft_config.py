"""PEFT's adapter_config.json. Each setting is applied, known to change nothing, or refused."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

from jaxggml.models._conversion import Document

_HARMLESS = r"""
    # Where the adapter came from.
    base_model_name_or_path | revision | auto_mapping | task_type | unsloth.*
    # Which modules have an adapter, which the tensors show too.
    | (target|exclude)_modules | layers_(to_transform|pattern) | ensure_weight_tying
    # For training, or for a feature that another setting would turn on.
    | lora_dropout | inference_mode | eva_config | runtime_config | megatron_core
    | qalora_group_size
"""
# The other ways to start, such as PiSSA's, also change the model's own weights.
_STARTS = (True, False, "gaussian", "eva", "orthogonal")


class PeftConfig:
    def __init__(self, path: Path) -> None:
        self._document = config = Document.read(path)
        config.expect("peft_type", "LORA")
        config.expect("bias", "none")
        for key in ("use_dora", "lora_bias", "modules_to_save", "trainable_token_indices"):
            if config.get(key):
                config.refuse(key, "but only an adapter's two factors are applied")
        if config.get("init_lora_weights", True) not in _STARTS:
            config.refuse("init_lora_weights", "which needs other weights than the model's own")
        self._usual = {"rank": config.integer("r"), "alpha": config["lora_alpha"]}
        self._patterns = {kind: config.get(f"{kind}_pattern") or {} for kind in self._usual}
        self._is_stabilized = bool(config.get("use_rslora"))
        self._parameters = config.get("target_parameters") or []
        # Files from before 0.18 do not say.
        numbers = re.findall(r"\d+", str(config.get("peft_version", "0.17.0")))
        self._version = tuple(map(int, numbers[:3]))
        config.refuse_unread(_HARMLESS)

    def rank(self, target: str) -> int:
        """`target` is the name of a module, or that of a parameter in `target_parameters`."""
        return int(self._setting("rank", target))

    def scale(self, target: str) -> float:
        return float(
            self._setting("alpha", target)
            / self.rank(target) ** (0.5 if self._is_stabilized else 1)
        )

    def targets(self, parameter: str) -> bool:
        return any(f".{parameter}".endswith(f".{name}") for name in self._parameters)

    def transposes_stack(self, has_inputs_first: bool) -> bool:
        """Whether PEFT adds `(B @ A).T` to each matrix of a stack, rather than `B @ A`.

        `has_inputs_first` says that the checkpoint's matrices are `[in, out]`, as gpt-oss's are.
        """
        if self._version < (0, 19):
            return True
        return has_inputs_first != (self._version == (0, 19, 0))

    def _setting(self, kind: str, target: str) -> Any:
        try:
            patterns = self._patterns[kind].items()
            own = (v for pattern, v in patterns if re.fullmatch(rf"(.*\.)?({pattern})", target))
            value = next(own, self._usual[kind])
        except (re.error, AttributeError):
            self._document.refuse(f"{kind}_pattern", "not regular expressions with numbers")
        if not isinstance(value, int | float) or (kind == "rank" and value < 1):
            raise ValueError(f"adapter_config.json gives {target} the {kind} {value!r:.60}")
        return value

"""PEFT's LoRA adapters, merged into the weights that they were trained over."""

import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from sam3_triton.errors import CheckpointError

_FACTOR = re.compile(
    r"(.+)\.lora_(A\.weight|B\.weight|B\.bias|embedding_A|embedding_B|magnitude_vector)(\.weight)?"
)
# Others, such as PiSSA's, change the base model's weights too.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")
_UNMERGED = (
    *("alora_invocation_tokens", "arrow_config", "kasa_config", "layer_replication"),
    *("target_parameters", "trainable_token_indices", "use_bdlora", "use_qalora"),
)


@dataclass(frozen=True)
class Change:
    """To one module's weight: `scale * up @ down`."""

    down: Tensor
    up: Tensor
    scale: float
    bias: Tensor | None = None
    lengths: Tensor | None = None  # DoRA's, of each row afterwards

    def fits(self, shape: tuple[int, ...]) -> bool:
        sizes = [x.numel() for x in (self.bias, self.lengths) if x is not None]
        return (len(self.up), *self.down.shape[1:]) == shape and set(sizes) <= {shape[0]}

    def on_weight(self, weight: Tensor, rows: tuple[slice, ...]) -> Tensor:
        """In FP32, since half precision would round a small change away."""
        product = self.up[rows].float().flatten(1) @ self.down.float().flatten(1)
        merged = weight.float().flatten(1) + self.scale * product
        if self.lengths is not None:
            merged *= (self.lengths.flatten()[rows].float() / merged.norm(dim=1))[:, None]
        return merged.view(weight.shape)

    def on_bias(self, bias: Tensor, rows: tuple[slice, ...]) -> Tensor:
        return bias if self.bias is None else bias.float() + self.scale * self.bias[rows].float()


def split_adapter(
    tensors: dict[str, Tensor], config: dict[str, Any], path: Path
) -> tuple[dict[str, Tensor], dict[str, Change]]:
    """The tensors that it replaces whole, and its changes. Both have PEFT's names."""
    _check_kind(config, path)
    whole, factors = {}, dict[str, dict[str, Tensor]]()
    for key, tensor in tensors.items():
        if match := _FACTOR.fullmatch(key):
            factors.setdefault(match[1], {})[match[2]] = tensor
        else:
            whole[key] = tensor
    return whole, {module: _change(module, x, config, path) for module, x in factors.items()}


def _check_kind(config: dict[str, Any], path: Path) -> None:
    faults = [name for name in _UNMERGED if config.get(name)]
    faults += ["init_lora_weights"] * (config.get("init_lora_weights", True) not in _PLAIN_STARTS)
    faults += ["peft_type"] * (config.get("peft_type") != "LORA")
    if faults:
        raise CheckpointError(
            f"{path} has {faults[-1]} {config.get(faults[-1])!r}, which cannot be merged here. "
            "Call PEFT's merge_and_unload(), and save the model that it gives"
        )


def _change(module: str, factors: dict[str, Tensor], config: dict[str, Any], path: Path) -> Change:
    embedding = any(name.startswith("embedding") for name in factors)
    names = ["embedding_A", "embedding_B"] if embedding else ["A.weight", "B.weight"]
    names += ["magnitude_vector"] * bool(config.get("use_dora"))
    for name in names:
        if name not in factors:
            raise CheckpointError(f"{path} has no tensor {module}.lora_{name}")
    down, up = factors[names[0]], factors[names[1]]
    if min(down.ndim, up.ndim) < 2 or not 0 < len(down) == math.prod(up.shape[1:]):
        raise CheckpointError(
            f"in {path}, the factors of {module} have shapes {list(down.shape)} and "
            f"{list(up.shape)}, which cannot be multiplied"
        )
    if embedding and "magnitude_vector" in factors:
        raise CheckpointError(f"{path} has DoRA on the embedding {module}: merge it with PEFT")
    rank = len(down)
    scale = _alpha(module, config, path) / (math.sqrt(rank) if config.get("use_rslora") else rank)
    if embedding:
        return Change(up.T, down.T, scale)
    return Change(down, up, scale, factors.get("B.bias"), factors.get("magnitude_vector"))


def _alpha(module: str, config: dict[str, Any], path: Path) -> float:
    # The output layer of a whole nn.MultiheadAttention takes that module's settings.
    target = module.removeprefix("base_model.model.").partition(".base_layer")[0]
    try:
        for pattern, alpha in (config.get("alpha_pattern") or {}).items():
            if re.fullmatch(rf"(.*\.)?({pattern})", target):
                return float(alpha)
        return float(config["lora_alpha"])
    except (re.error, LookupError, TypeError, ValueError, AttributeError):
        raise CheckpointError(f"{path} has no valid lora_alpha or alpha_pattern") from None

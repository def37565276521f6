"""Multi-head latent attention. The model makes its queries and latents, and the keys' projection moves to the queries.

Weights are read where the model keeps them, so loading or moving them needs no second call.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from attnkit import MlaWeights, mla_project_values

from ._inference import untraced, working_type
from ._lazy import Recipe
from ._shortcuts import attachment, fingerprint, is_accelerated, is_ours, override, why_not_a_matrix

WIDEST_KEY = 576
_WIDEST_MATRIX = 16384
# kv_b_proj makes each head's plain key channels and then its values, and the rotary channels follow the plain ones.
_EXPAND_KV = "9e80ad47ba0d"


def install(module: Any) -> None:
    override(module, "expand_kv", _expand_lazily)
    for name, child in module.named_children():
        if type(child) is torch.nn.Linear and name != "kv_b_proj":
            override(child, "forward", _project, module.config)


def why_not_absorbed(module: Any) -> str | None:
    if not is_ours(module.expand_kv) or fingerprint(type(module).expand_kv) != _EXPAND_KV:
        return "expand_kv is not the code that attnkit knows"
    if problem := why_not_a_matrix(module.kv_b_proj) or attachment(module.kv_b_proj):
        return f"kv_b_proj {problem}"
    if module.kv_b_proj.in_features + module.qk_rope_head_dim > WIDEST_KEY:
        return f"its latents have more than {WIDEST_KEY} channels"
    return None


class Expanded(Recipe):
    """Every head's keys and values, from latents [B, 1, S, L] and their rotary channels."""

    def __init__(self, module: Any, latents: Tensor, rotary: Tensor) -> None:
        self.module, self.rows = module, (latents, rotary)
        self.weight: Tensor = module.kv_b_proj.weight
        self.plain = module.qk_nope_head_dim
        self.heads = len(self.weight) // (self.plain + module.v_head_dim)

    def make(self) -> Sequence[Tensor]:
        made: Sequence[Tensor] = type(self.module).expand_kv(self.module, *self.rows)
        return made

    def is_cheaper(self, queries: int) -> bool:
        """Expanding costs an up-projection for every cached token, and absorbing costs more for every query and key."""
        _, _, keys, latent = self.rows[0].shape
        head, pairs = len(self.weight) // self.heads, queries * (2 * keys - queries) // 2
        return bool(queries > 1 and (keys - queries) * latent * head < pairs * (2 * latent - head))

    def absorb(self, q: Tensor) -> Tensor:
        """Queries [B, Sq, H, Dn + Dr] for the keys, to queries [B, Sq, H, L + Dr] for the latents."""
        k_up = self._up(q)[:, : self.plain]
        return torch.cat([_times(q[..., : self.plain], k_up.mT), q[..., self.plain :]], dim=3)

    def values(self, latents: Tensor) -> Tensor:
        return _times(latents, self._up(latents)[:, self.plain :])

    def _up(self, like: Tensor) -> Tensor:
        return self.weight.detach().to(like.dtype).view(self.heads, -1, self.weight.shape[1])


def _expand_lazily(module: Any, *args: Tensor, **kwargs: Tensor) -> Any:
    if kwargs or not is_accelerated(module.config):
        return type(module).expand_kv(module, *args, **kwargs)
    return _expand(module, *args)


@untraced
def _expand(module: Any, latents: Tensor, rotary: Tensor) -> Any:
    if why_not_absorbed(module):
        return type(module).expand_kv(module, latents, rotary)
    recipe, dtype, device = Expanded(module, latents, rotary), working_type(latents), latents.device
    rows = (latents.shape[0], recipe.heads, latents.shape[2])
    widths = (recipe.plain + rotary.shape[3], module.v_head_dim)
    return tuple(recipe.lazy(part, (*rows, width), dtype, device) for part, width in enumerate(widths))


def _times(x: Tensor, matrices: Tensor) -> Tensor:
    """[B, Sq, H, K] times a matrix [N, K] for each head. `mla_project_values` reads just `v_up`, and a norm's size."""
    norm = x.new_empty(x.shape[3])
    weights = MlaWeights(v_up=matrices, kv_norm=norm, kv_down=None, q_up=None, k_up=None)
    result: Tensor = mla_project_values(x.flatten(0, 1), weights).unflatten(0, x.shape[:2])
    return result


def _project(linear: Any, config: Any, input: Tensor) -> Any:
    """An MLA layer's other projections. For a step of decoding in 16 bits, attnkit's products are the CPU's faster."""
    if is_accelerated(config) and not torch.compiler.is_compiling() and _is_a_cpu_step(linear, input):
        outputs, inputs = linear.weight.shape
        blocks = -(-outputs // _WIDEST_MATRIX)
        if inputs <= _WIDEST_MATRIX and outputs % blocks == 0:
            matrices = linear.weight.detach().unflatten(0, (blocks, -1))
            return _times(input[:, :, None].expand(-1, -1, blocks, -1), matrices).flatten(2)
    return type(linear).forward(linear, input)


def _is_a_cpu_step(linear: Any, x: Tensor) -> bool:
    if torch.is_grad_enabled() or not x.is_cpu or x.ndim != 3 or x.shape[1] != 1 or why_not_a_matrix(linear):
        return False
    return x.itemsize == 2 and x.dtype == linear.weight.dtype == working_type(x)

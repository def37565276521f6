"""The models that `accelerate` serves, by transformers' `model_type`. The tests run each against its own attention."""

from collections.abc import Callable
from typing import Any

from ..._types import Pairing
from ._mla import LatentAttention
from ._v4 import compressed_attention

# These call the registered attention function once in each layer, and their masks say no more than their configs do.
LLAMA_STYLE = {
    "apertus", "arcee", "bitnet", "cohere", "cohere2", "cwm", "dots1", "ernie4_5", "ernie4_5_moe", "exaone4",
    "flex_olmo", "gemma", "gemma2", "gemma3_text", "glm", "glm4", "glm4_moe", "gpt2", "gpt_bigcode", "gpt_neox",
    "gpt_oss", "granite", "granitemoe", "helium", "hunyuan_v1_dense", "hunyuan_v1_moe", "llama", "mimo_v2_flash",
    "minimax_m2", "ministral", "ministral3", "mistral", "mixtral", "olmo", "olmo2", "olmo3", "olmoe", "phi", "phi3",
    "phimoe", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe", "seed_oss", "smollm3", "starcoder2",
}  # fmt: skip

# In these the whole attention module is replaced, by a function of the module, the step and its packed tokens.
WHOLE_LAYERS: dict[str, Callable[..., Any]] = {
    "axk1": LatentAttention(),
    "deepseek_v2": LatentAttention(Pairing.ADJACENT),
    "deepseek_v3": LatentAttention(),
    "deepseek_v32": LatentAttention(Pairing.ADJACENT, index_pairing=Pairing.HALVES),
    "deepseek_v4": compressed_attention,
    "glm4_moe_lite": LatentAttention(),
    "glm_moe_dsa": LatentAttention(Pairing.ADJACENT, index_pairing=Pairing.ADJACENT, shares_indices=True),
    "longcat_flash": LatentAttention(Pairing.ADJACENT),
    "minicpm3": LatentAttention(Pairing.HALVES),
    "mistral4": LatentAttention(scales_by_position=True),
    "youtu": LatentAttention(),
}

"""Small random models of each family, whose attention is far from uniform and whose windows and top-k are short."""

import torch
import transformers

VOCABULARY, WINDOW, TOP_K = 99, 7, 6
_COMMON = {
    **{"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2},
    **{"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4},
}
# Each is set in the configs that have it.
_OPTIONAL = {
    **{"num_key_value_heads": 2, "head_dim": 16, "sliding_window": WINDOW, "attn_logit_softcapping": 1.5},
    **{"use_sliding_window": True, "max_window_layers": 1, "sliding_window_pattern": 2, "rotary_dim": 8},
    **{"intermediate_size": 48, "moe_intermediate_size": 16, "shared_expert_intermediate_size": 16},
    **{"num_experts": 2, "num_local_experts": 2, "n_routed_experts": 2, "num_experts_per_tok": 2},
    **{"n_group": 1, "topk_group": 1, "first_k_dense_replace": 1},
}
_LATENT = {
    **{"num_key_value_heads": 4, "q_lora_rank": 24, "kv_lora_rank": 32},
    **{"qk_nope_head_dim": 16, "qk_rope_head_dim": 8, "v_head_dim": 24},
}
_INDEXER = {"index_topk": TOP_K, "index_n_heads": 32, "index_head_dim": 32}  # with few heads, scores tie at 0
_YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 16}
_LONG = {"max_position_embeddings": 64, "rope_parameters": _YARN | {"mscale": 1.0, "mscale_all_dim": 0.707}}
_MIXED = {"layer_types": ["sliding_attention", "full_attention"]}
_FAMILIES = {
    "dots1": {"n_shared_experts": 1},
    "gemma3_text": _MIXED,
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "deepseek_v2": _LONG | {"q_lora_rank": None},
    "deepseek_v3": _LONG | {"attention_bias": True},
    "deepseek_v32": _LONG | _INDEXER,
    "glm4_moe_lite": {"rope_interleave": False},
    "glm_moe_dsa": _INDEXER | {"num_hidden_layers": 3, "indexer_types": ["full", "shared", "full"]},
    "longcat_flash": {"num_layers": 1, "head_dim": 8, "ffn_hidden_size": 48, "expert_ffn_hidden_size": 16}
    | {"moe_topk": 4, "zero_expert_num": 2},
    "mistral4": _LONG | {"rope_parameters": _LONG["rope_parameters"] | {"llama_4_scaling_beta": 0.3}},
    "deepseek_v4": _INDEXER
    | {"num_hidden_layers": 3, "mlp_layer_types": 3 * ["moe"], "num_key_value_heads": 1, "hc_mult": 2}
    | {"layer_types": ["compressed_sparse_attention", "heavily_compressed_attention", "sliding_attention"]}
    | {"compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 16}}
    | {"head_dim": 64, "q_lora_rank": 24, "o_lora_rank": 16, "o_groups": 2, "index_topk": 3, "hc_sinkhorn_iters": 2},
}


def small_config(family, **changes):
    defaults = transformers.AutoConfig.for_model(family).to_dict()
    options = _COMMON | {name: value for name, value in _OPTIONAL.items() if name in defaults}
    if "kv_lora_rank" in defaults:
        options = {name: value for name, value in options.items() if name != "head_dim"} | _LATENT
    return transformers.AutoConfig.for_model(family, **options | _FAMILIES.get(family, {}) | changes)


def small_model(family, **changes):
    """In float32 with eager attention. Every token goes to every expert, so that rounding changes no route."""
    options = {"attn_implementation": "eager", "experts_implementation": "eager", "dtype": torch.float32}
    config = small_config(family, **changes)
    if family == "mistral4":  # which has no automatic class
        model = transformers.Mistral4ForCausalLM._from_config(config, **options)
    else:
        model = transformers.AutoModelForCausalLM.from_config(config, **options)
    for name, parameter in model.eval().requires_grad_(False).named_parameters():
        values = torch.randn(parameter.shape)
        if parameter.ndim > 1 and "position_bias" not in name:
            values /= 8
        elif name.endswith("sinks"):
            values += 1
        elif parameter.ndim == 1:  # gains and biases, around their usual values
            values = parameter + values / 4
        parameter.copy_(values.bfloat16())  # so that every type has the same weights
    model.generation_config.eos_token_id = None
    return model

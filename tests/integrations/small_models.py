"""Small random models of each family, whose attention is far from uniform and whose windows and top-k are short."""

import dataclasses

import torch
import transformers

VOCABULARY, WINDOW, TOP_K = 99, 7, 6


def _sizes(names_by_size):
    return {name: size for size, names in names_by_size.items() for name in names.split()}


# Each is set in the configs that have it.
_SMALL = _sizes(
    {
        1: "n_group topk_group first_k_dense_replace max_window_layers num_dense_layers n_groups mamba_n_groups"
        " depth n_shared_experts n_input_layers n_output_layers indexer_kv_heads num_blocks",
        2: "num_hidden_layers n_layer n_layers num_layers encoder_layers decoder_layers num_key_value_heads"
        " num_experts num_local_experts n_routed_experts moe_num_experts num_experts_per_tok moe_k hc_mult"
        " hc_sinkhorn_iters sliding_window_pattern linear_num_key_heads split_ngram_parts index_num_heads"
        " swa_num_key_value_heads",
        4: "num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads"
        " encoder_attention_heads swa_num_attention_heads linear_num_value_heads linear_num_heads"
        " indexer_compress_ratio",
        TOP_K: "index_topk",
        WINDOW: "sliding_window sliding_window_size attention_chunk_size attention_window_size",
        8: "rotary_dim mamba_d_state ssm_state_size state_size mamba_n_heads mamba_num_heads mamba_chunk_size"
        " mamba_dt_rank time_step_rank hidden_size_per_layer_input laurel_rank hc_lowrank indexer_budget floor_scale"
        " chunk_size",
        16: "head_dim swa_head_dim global_head_dim kv_channels moe_intermediate_size shared_expert_intermediate_size"
        " shared_intermediate_size shared_experts_intermediate_size moe_shared_expert_intermediate_size mamba_d_head"
        " mamba_head_dim linear_key_head_dim linear_value_head_dim linear_head_dim o_lora_rank shape_embed_dim"
        " pronunciation_embed_dim",
        32: "index_n_heads index_head_dim indexer_head_dim indexer_n_heads",  # with few heads, scores tie at 0
        48: "intermediate_size ffn_dim encoder_ffn_dim decoder_ffn_dim ffn_hidden_size intermediate_size_mlp dff"
        " dense_intermediate_size first_dense_intermediate_size mlp_only_intermediate_size expert_ffn_hidden_size",
        64: "hidden_size d_model n_embd word_embed_proj_dim embedding_size lru_width emb_dim ple_embed_dim",
        VOCABULARY: "vocab_size vocab_size_per_layer_input unpadded_vocab_size ngram_vocab_size_base"
        " encoder_hash_byte_group_vocab shape_vocab_size pronunciation_vocab_size",
    }
)
_SMALL |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1, "is_decoder": True}
_SMALL |= {"use_sliding_window": True}
_LATENT = {
    **{"num_key_value_heads": 4, "q_lora_rank": 24, "kv_lora_rank": 32},
    **{"qk_nope_head_dim": 16, "qk_rope_head_dim": 8, "v_head_dim": 24},
}
_YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 16}
_LONG = {"max_position_embeddings": 64, "rope_parameters": _YARN | {"mscale": 1.0, "mscale_all_dim": 0.707}}
_SHARED_CACHES = {"num_hidden_layers": 4, "layer_types": 2 * ["sliding_attention", "full_attention"]}
_SHARED_CACHES |= {"num_kv_shared_layers": 2}
_THEN_ATTENTION = ["linear_attention", "full_attention"]
_SWA_LATENT = {f"swa_{name}": size for name, size in _LATENT.items()} | {
    "swa_num_attention_heads": 4,
    "swa_head_dim": 24,
}
_FAMILIES = {
    "bamba": {"attn_layer_indices": [1]},
    "blt": {"patch_in_forward": False, "use_cache": False},
    "blt_local_encoder": {"hidden_size_global": 64},
    "blt_local_decoder": {"hidden_size_global": 64},
    "cohere_compass_text": {
        "rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [3, 3, 2]}}
    },
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "dory": {"initializer_range": 1.0}
    | {"num_hidden_layers": 3, "layer_types": ["sliding_attention", "full_attention", "sliding_attention"]},
    "dots3_note_vision_encoder": {"mlp_layer_types": 2 * ["dense"], "adapter_in_dim": 64, "adapter_out_dim": 64},
    "dots3_note_audio_encoder": {"adapter_input_size": 64, "adapter_out_dim": 64},
    "dots3_note_text": _SWA_LATENT,
    "falcon_h1": {"mamba_d_ssm": 128},
    "glm5_next_text": {"qk_rope_head_dim": 0, "index_kpool": 4, "index_topk": 8},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "granitemoehybrid": {"layer_types": _THEN_ATTENTION},
    "inkling2_loop_text": {"num_hidden_layers": 3, "layer_types": ["hybrid_sliding", "hybrid", "hybrid"]}
    | {"n_layers_per_attn_res_block": 1, "loop_layer_index_start": 1, "loop_layer_index_end": 2},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {
        "index_pool_size": 16,
        "index_compression": 2,
        "index_num_local_tokens": 2,
        "index_num_sink_tokens": 1,
    },
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "mamba2": {"num_heads": 8},
    "phi4_multimodal_audio": {
        "nemo_conv_channels": 16,
        "ext_pw_out_channel": 64,
        "depthwise_separable_out_channel": 64,
    },
    "recurrent_gemma": {"num_hidden_layers": 3},
    "reformer": {"axial_pos_embds": False},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"num_hidden_layers": 3, "layers_block_type": ["linear_attention", "hybrid", "hybrid"]},
    "zamba2": {"num_hidden_layers": 3, "layers_block_type": ["linear_attention", "hybrid", "hybrid"]},
    "zaya": {"num_experts_per_tok": 1},
    "gemma2": {"attn_logit_softcapping": 1.5},
    "gemma3n_text": _SHARED_CACHES | {"activation_sparsity_pattern": 4 * [0.0]},
    "gemma4_text": _SHARED_CACHES,
    "gemma4_unified_text": _SHARED_CACHES,
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "deepseek_v2": _LONG | {"q_lora_rank": None},
    "deepseek_v3": _LONG | {"attention_bias": True},
    "deepseek_v32": _LONG,
    "glm4_moe_lite": {"rope_interleave": False},
    "glm_moe_dsa": {"num_hidden_layers": 3, "indexer_types": ["full", "shared", "full"]},
    "longcat_flash": {"num_layers": 1, "head_dim": 8, "moe_topk": 4, "zero_expert_num": 2},
    "mistral4": _LONG | {"rope_parameters": _LONG["rope_parameters"] | {"llama_4_scaling_beta": 0.3}},
    "deepseek_v4": {"num_hidden_layers": 3, "mlp_layer_types": 3 * ["moe"], "num_key_value_heads": 1}
    | {"layer_types": ["compressed_sparse_attention", "heavily_compressed_attention", "sliding_attention"]}
    | {"compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 16}}
    | {"head_dim": 64, "q_lora_rank": 24, "o_groups": 2, "index_topk": 3},
}


def _small_options(default):
    """With one layer of each kind."""
    fields = {field.name for field in dataclasses.fields(default)}
    options = {name: value for name, value in _SMALL.items() if name in fields}
    if "kv_lora_rank" in fields:
        options = {name: value for name, value in options.items() if name != "head_dim"} | _LATENT
    if "layer_types" in fields and len(kinds := list(dict.fromkeys(default.layer_types or ()))) > 1:
        options |= {"layer_types": kinds, "num_hidden_layers": len(kinds)}
    for name in default.sub_configs:
        if (part := getattr(default, name)) is not None:
            options[name] = _small_options(part) | {"model_type": part.model_type}
    return options | _FAMILIES.get(default.model_type, {})


def small_config(family, **changes):
    default = transformers.AutoConfig.for_model(family)
    return type(default)(**_small_options(default) | changes)


def small_model(family, auto=transformers.AutoModelForCausalLM, **changes):
    """In float32. Every token goes to every expert, so that rounding changes no route."""
    config = small_config(family, **changes)
    options = {"experts_implementation": "eager", "dtype": torch.float32}
    if family == "mistral4":  # which has no automatic class
        model = transformers.Mistral4ForCausalLM._from_config(config, **options)
    else:
        model = auto.from_config(config, **options)
    if getattr(config, "attn_logit_softcapping", None):  # which sdpa lacks
        model.set_attn_implementation("eager")
    for name, parameter in model.eval().requires_grad_(False).named_parameters():
        values = torch.randn(parameter.shape)
        if parameter.ndim > 1 and "position_bias" not in name:
            values /= 8
        elif name.endswith("sinks"):
            values += 1
        elif parameter.ndim == 1:  # gains and biases, around their usual values
            values = parameter + values / 4
        parameter.copy_(values.bfloat16())  # so that every type has the same weights
    model.generation_config.eos_token_id = model.generation_config.forced_eos_token_id = None
    return model

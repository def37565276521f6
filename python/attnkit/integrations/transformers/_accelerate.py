"""Checks a model, names attnkit as its attention, and attaches the shortcuts. The model's own code goes on running."""

import inspect
from collections import defaultdict, deque
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from transformers import Cache, DynamicCache, EncoderDecoderCache, PreTrainedModel

from attnkit import ArgumentError, devices

from . import _decoding, _latents, _sparse
from ._attend import refuse_dropout
from ._cache import PagedLayer, new_paged_layer, page
from ._inference import untraced
from ._layers import attention_layers
from ._masks import runs_without_a_cache
from ._pools import Storage
from ._shortcuts import ACCELERATED, is_accelerated, override

_RECORDED_CALLS = 64

Model = TypeVar("Model", bound=torch.nn.Module)


def accelerate(model: Model, *, cache_dtype: torch.dtype | None = None) -> Model:
    """Moves the attention of a loaded model's decoder onto attnkit with a paged cache, in place, and returns the model.

    `cache_dtype` is `torch.int8` or `torch.float8_e4m3fn` for a quantised cache. A model that cannot be served raises
    `attnkit.ArgumentError`, and is left as it was. `model.set_attn_implementation("eager")` undoes the call.
    """
    if cache_dtype not in (None, torch.int8, torch.float8_e4m3fn):
        problem = f"is {cache_dtype!r}, expected None, torch.int8 or torch.float8_e4m3fn"
        raise ArgumentError("accelerate", "cache_dtype", problem)
    stack = _down_to_the_decoder(model)
    layers = _decoder_layers(stack[-1]) if stack else []
    if obstacle := _obstacle(stack, layers):
        raise ArgumentError("accelerate", "model", f"is a {type(model).__name__}, {obstacle}")

    decoder = stack[-1]
    latent_layers = [layer for layer in layers if hasattr(layer, "expand_kv")]
    storage = Storage(cache_dtype, bool(latent_layers), getattr(decoder.config, "qk_rope_head_dim", 0))
    for part in (*stack, *layers):
        part.config._attn_implementation_internal = ACCELERATED  # the property would set the towers' too
    _hook(decoder, _before_the_decoder)
    first = next((layer for layer in layers if hasattr(layer, "layer_idx")), layers[0])
    _hook(first, _before_attention, storage)  # the cache may be one that the decoder has just made
    for layer in latent_layers:
        _latents.install(layer)
    for layer in layers:
        _decoding.install(layer)
        _sparse.install(layer)
    for part in stack:
        if hasattr(part, "init_continuous_batching"):
            override(part, "init_continuous_batching", _init_continuous_batching, decoder)
    return model


def _down_to_the_decoder(model: Any) -> list[Any]:
    """transformers' models from the outermost in, to the one that holds the text decoder's layers."""
    modules = model.modules() if isinstance(model, torch.nn.Module) else ()
    parts = [module for module in modules if isinstance(module, PreTrainedModel)]
    if not parts:
        return []
    text = parts[0].config.get_text_config(decoder=True)
    outermost: Any = next((part for part in parts if part.config is text), parts[0])
    decoder = outermost.get_decoder()
    if not isinstance(decoder, PreTrainedModel) or not attention_layers(decoder):
        decoder = outermost.base_model if isinstance(outermost.base_model, PreTrainedModel) else outermost
    return [part for part in parts if any(inner is decoder for inner in part.modules())]


def _decoder_layers(decoder: Any) -> list[Any]:
    """Without those of towers for images or sound. A decoder with no layers of its own is made of its parts."""
    config = decoder.config
    towers = [getattr(config, name) for name in config.sub_configs] if hasattr(config, "num_hidden_layers") else []
    return [layer for layer in attention_layers(decoder).values() if not any(layer.config is part for part in towers)]


def _obstacle(stack: list[Any], layers: list[Any]) -> str | None:
    """Why the model cannot be served, if it cannot."""
    if not stack:
        return "expected one of transformers' models"
    if not layers or not stack[-1]._can_set_attn_implementation():
        return "which does not use transformers' attention interface"
    widths = [width for layer in layers if isinstance(width := getattr(layer, "head_dim", None), int)]
    if max(widths, default=0) > _latents.WIDEST_KEY:
        return f"whose keys have {max(widths)} channels, more than {_latents.WIDEST_KEY}"

    places = sorted({str(parameter.device) for layer in layers for parameter in layer.parameters()})
    usable = [device.device for device in devices()]
    if len(places) > 1 or places[0] not in usable:
        return f"whose weights are on {' and '.join(places)}, expected just one of {', '.join(usable)}"
    dtypes = [torch.bfloat16, torch.float16] + [torch.float32] * (places == ["cpu"])
    if (dtype := stack[-1].dtype) not in dtypes:
        return f"whose type is {dtype}, expected on {places[0]} one of {', '.join(map(str, dtypes))}"
    return None


def _hook(module: torch.nn.Module, function: Any, *settings: Any) -> None:
    """Replaces the hook of an earlier `accelerate`."""
    hook = partial(_while_accelerated, function, settings)
    for key, old in module._forward_pre_hooks.items():
        if isinstance(old, partial) and old.func is _while_accelerated:
            module._forward_pre_hooks[key] = hook
            return
    module.register_forward_pre_hook(hook, with_kwargs=True)


def _while_accelerated(function: Any, settings: tuple[Any, ...], module: Any, args: Any, kwargs: Any) -> None:
    if is_accelerated(module.config):
        function(*settings, module, args, kwargs)


def _cache_among(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    cache = next((value for value in (*kwargs.values(), *args) if isinstance(value, Cache)), None)
    return cache.self_attention_cache if isinstance(cache, EncoderDecoderCache) else cache


@untraced
def _before_the_decoder(decoder: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Refuses what it must while the cache is still as it was."""
    if kwargs.get("output_attentions"):
        raise ArgumentError("accelerate", "output_attentions", "is True, but attnkit never holds attention weights")
    if decoder.training:
        refuse_dropout(getattr(decoder.config, "attention_dropout", 0))
    if not isinstance(cache := _cache_among(args, kwargs), DynamicCache):
        return
    if not cache.layers:
        _add_compressed_layers(cache, decoder.config)
    elif layer := next((layer for layer in cache.layers if getattr(layer, "compression_tails", None)), None):
        given = inspect.signature(decoder.forward).bind_partial(*args).arguments | kwargs
        _refuse_another_past(layer, given.get("attention_mask"))


def _add_compressed_layers(cache: Any, config: Any) -> None:
    """A cache that was made without a config grows plain layers, which have no place for compressed rows."""
    layers = DynamicCache(config=config).layers
    if compressed := [layer for layer in layers if hasattr(layer, "compression_history")]:
        cache.layers, cache.layer_class_to_replicate = layers, None
        # It had no layers to tell if `activate_past_recording` was called, so it may have been.
        cache.activate_past_recording()
        for layer in compressed:
            layer.compression_history = defaultdict(partial(deque, maxlen=_RECORDED_CALLS))


def _refuse_another_past(layer: Any, mask: Any) -> None:
    if not isinstance(layer, PagedLayer) or layer.table is None:
        return
    notes = layer.table.notes
    if mask is None:
        differs = notes.min(initial=0) < 0
    elif isinstance(mask, torch.Tensor) and mask.ndim == 2:
        shown = mask[:, : notes.shape[1]].bool().cpu().numpy()
        differs = shown.shape == notes.shape and np.where(shown, notes < 0, notes > 0).any()
    else:
        return
    if differs:
        problem = "hides or shows other cached tokens than before, but they are already compressed"
        raise ArgumentError("accelerate", "attention_mask", f"{problem}: start from an empty cache")


@untraced
def _before_attention(storage: Storage, layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    cache = _cache_among(args, kwargs)
    runs_without_a_cache.set(cache is None)
    if isinstance(cache, DynamicCache) and not cache.offloading:
        for held in cache.layers:
            page(held, storage)
        if cache.layer_class_to_replicate is not None:
            cache.layer_class_to_replicate = partial(new_paged_layer, storage)  # type: ignore[assignment]


def _init_continuous_batching(model: Any, decoder: Any, *args: Any, **kwargs: Any) -> Any:
    """Its manager admits a new attention only by a name with "flash" in it, which then gets lengths and no masks.

    Models take that name for other things too, so it lasts just while the manager is made.
    """
    start = partial(type(model).init_continuous_batching, model, *args, **kwargs)
    if not is_accelerated(decoder.config):
        return start()
    if not decoder._supports_flash_attn:
        problem = f"is a {type(model).__name__}, whose attention needs masks that continuous batching would not build"
        raise ArgumentError("accelerate", "model", problem)
    names = [(config, config._attn_implementation) for config in (model.config, decoder.config)]
    try:
        for config, _ in names:
            config._attn_implementation_internal = "attnkit_flash"
        return start()
    finally:
        for config, name in names:
            config._attn_implementation_internal = name

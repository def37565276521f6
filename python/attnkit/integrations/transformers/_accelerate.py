"""Checks a model, then wraps its decoder so that each forward pass hands its attention layers a `Step`."""

import copy
import inspect
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import DynamicCache, PreTrainedModel

from ..._calls import devices
from ..._types import ArgumentError
from ._families import LLAMA_STYLE, WHOLE_LAYERS
from ._history import History, history_in
from ._inference import refuse_dropout, untraced, without_backward
from ._mla import LatentAttention, check_projections
from ._step import Step

IMPLEMENTATION = "attnkit_accelerated"
_WIDEST_KEY = 576
_NOT_CAUSAL = {"is_causal": False, "use_bidirectional_attention": True, "add_cross_attention": True}

Model = TypeVar("Model", bound=PreTrainedModel)


def accelerate(model: Model, *, cache_dtype: torch.dtype | None = None) -> Model:
    """Moves the attention of a loaded decoder onto attnkit with a paged cache, in place, and returns the model.

    `cache_dtype` is `torch.int8` or `torch.float8_e4m3fn` for a quantised cache. A model that cannot be served raises
    `attnkit.ArgumentError`, and is left as it was. `model.set_attn_implementation("eager")` undoes the call.
    """
    if cache_dtype not in (None, torch.int8, torch.float8_e4m3fn):
        problem = f"is {cache_dtype!r}, expected None, torch.int8 or torch.float8_e4m3fn"
        raise ArgumentError("accelerate", "cache_dtype", problem)
    if obstacle := _obstacle(model):
        raise ArgumentError("accelerate", "model", f"is a {type(model).__name__}, {obstacle}")
    if isinstance(WHOLE_LAYERS.get(model.config.model_type), LatentAttention):
        for module in _attention_modules(model):
            check_projections(module)
    _install(model, cache_dtype)
    return model


def _install(model: Any, codes: torch.dtype | None) -> None:
    decoder, layer = model.base_model, WHOLE_LAYERS.get(model.config.model_type)
    modules = _attention_modules(decoder)

    # Models that were built from one config share it, and the others must not change.
    shared, config = model.config, copy.deepcopy(model.config)
    config._attn_implementation = IMPLEMENTATION
    for module in model.modules():
        if getattr(module, "config", None) is shared:
            module.config = config
    for module in modules:
        if layer:
            module.forward = partial(_run_layer, layer, module)
        else:
            module.attnkit_window = _window(config, module.layer_idx)
    parameters = list(inspect.signature(type(decoder).forward).parameters)[1:]
    decoder.forward = partial(_run_decoder, decoder, parameters, len(modules), codes)
    model._is_stateful = False  # which would rule out assisted decoding, but our compressors can take tokens back


def _attention_modules(decoder: torch.nn.Module) -> list[Any]:
    return [module for module in decoder.modules() if type(module).__name__.endswith(("Attention", "MLA"))]


def _key_width(module: Any) -> int:
    if hasattr(module, "kv_lora_rank"):
        return int(module.kv_lora_rank + module.qk_rope_head_dim)
    return int(module.head_dim if hasattr(module, "head_dim") else module.head_size)


def _window(config: Any, layer: int) -> int | None:
    types = getattr(config, "layer_types", None)
    return getattr(config, "sliding_window", None) if types is None or types[layer] == "sliding_attention" else None


def _obstacle(model: Any) -> str | None:
    """Why the model cannot be served, if it cannot."""
    if not isinstance(model, PreTrainedModel):
        return "expected one of transformers' models"
    config = model.config
    decoder: Any = model.base_model
    if config.model_type not in LLAMA_STYLE | WHOLE_LAYERS.keys():
        return f'whose model_type {config.model_type!r} is not served. attn_implementation="attnkit" may run it'
    if not type(decoder).__module__.startswith("transformers.models."):
        return "whose code is not transformers' own: load it without trust_remote_code"
    for option, value in _NOT_CAUSAL.items():
        if getattr(config, option, None) == value:
            return f"whose config has {option}={value!r}, but only causal self-attention is served"
    if (width := max(map(_key_width, _attention_modules(decoder)), default=0)) > _WIDEST_KEY:
        return f"whose keys have {width} channels, more than {_WIDEST_KEY}"

    places = sorted({str(parameter.device) for parameter in decoder.parameters()})
    usable = [device.device for device in devices()]
    if len(places) > 1 or places[0] not in usable:
        return f"whose weights are on {' and '.join(places)}, expected just one of {', '.join(usable)}"
    dtypes = [torch.bfloat16, torch.float16] + [torch.float32] * (places == ["cpu"])
    if (dtype := decoder.get_input_embeddings().weight.dtype) not in dtypes:
        return f"whose type is {dtype}, expected on {places[0]} one of {', '.join(map(str, dtypes))}"
    return None


def _run_decoder(
    decoder: Any, parameters: list[str], layers: int, codes: torch.dtype | None, /, *args: Any, **kwargs: Any
) -> Any:
    forward = type(decoder).forward
    if decoder.config._attn_implementation != IMPLEMENTATION:
        return forward(decoder, *args, **kwargs)
    kwargs |= zip(parameters, args, strict=False)
    if kwargs.get("input_ids") is None and kwargs.get("inputs_embeds") is None:
        return forward(decoder, **kwargs)  # for its error

    cache_name = "cache" if "cache" in parameters else "past_key_values"  # transformers 5 has had both
    cache = kwargs.pop("past_key_values", kwargs.get("cache"))
    if cache is None and (decoder.config.use_cache if kwargs.get("use_cache") is None else kwargs["use_cache"]):
        cache = DynamicCache()
    step = _begin_step(cache, layers, codes, kwargs)
    step.history.is_running = True
    try:
        result = forward(decoder, **kwargs | {cache_name: cache, "attnkit_step": step})
    finally:
        step.history.is_running = False
    step.finish()
    return result


@untraced
def _begin_step(cache: Any, layers: int, codes: torch.dtype | None, given: dict[str, Any]) -> Step:
    if given.get("output_attentions"):
        raise ArgumentError("accelerate", "output_attentions", "is True, but attnkit never holds attention weights")
    if given.get("is_causal") is False:
        raise ArgumentError("accelerate", "is_causal", "is False, but only causal attention is served")
    history = History() if cache is None else history_in(cache, layers)
    mask, positions = given.get("attention_mask"), given.get("position_ids")
    # Without a mask or a cache, transformers takes a jump in the positions for the start of another sequence.
    jumps = mask is None and cache is None and positions is not None and (positions.diff() != 1).any()
    if jumps or given.get("cu_seq_lens_q") is not None:
        raise ArgumentError("accelerate", "position_ids", "packs several sequences into a row: pass a padded batch")
    tokens = given["inputs_embeds"] if given.get("input_ids") is None else given["input_ids"]
    real = _new_columns(history, mask, *tokens.shape[:2])
    return Step(history, real, tokens.device, codes, keeps_rows=cache is not None)


def _new_columns(history: History, mask: Any, requests: int, count: int) -> NDArray[np.bool]:
    """Which of the new tokens are real."""
    if history.columns and len(history.real) != requests:
        raise ArgumentError("accelerate", "cache", f"holds {len(history.real)} requests, but the input has {requests}")
    shape = (requests, history.columns + count)
    if mask is not None and getattr(mask, "shape", None) != shape:
        found = f"has shape {list(mask.shape)}" if isinstance(mask, torch.Tensor) else f"is a {type(mask).__name__}"
        raise ArgumentError("accelerate", "attention_mask", f"{found}, expected {list(shape)}: 0 for padding, else 1")
    real = np.ones(shape, bool) if mask is None else mask.bool().cpu().numpy()
    if history.columns and not np.array_equal(real[:, : history.columns], history.real):
        # No error, because generate() does this itself when an assistant drafts the padding token.
        warnings.warn("attention_mask changes for cached tokens, which attnkit keeps as they were", stacklevel=1)
    return real[:, history.columns :]


@untraced
def _run_layer(
    layer: Callable[..., Any], module: Any, /, hidden_states: torch.Tensor, *args: Any, **kwargs: Any
) -> Any:
    if (step := kwargs.get("attnkit_step")) is None:
        return type(module).forward(module, hidden_states, *args, **kwargs)
    refuse_dropout(module.attention_dropout if module.training else 0)

    def run(hidden: torch.Tensor) -> Any:
        with torch.autocast(hidden.device.type, enabled=False):  # the operators take one type throughout
            return layer(module, step, step.pack(hidden), *args, **kwargs)

    return without_backward(run, hidden_states)

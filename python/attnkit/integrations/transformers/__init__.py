"""attnkit in transformers' models, for inference. docs/transformers.md is the manual.

`accelerate(model)` moves a loaded model onto a paged cache. Importing this module also lets any model take
`attn_implementation="attnkit"`, which keeps transformers' own cache.
"""

from transformers import AttentionInterface, AttentionMaskInterface

from . import _gqa, _unpaged
from ._accelerate import IMPLEMENTATION, accelerate
from ._band_mask import BandMask
from ._inference import untraced

__all__ = ["accelerate"]

AttentionInterface.register("attnkit", _unpaged.attend)
AttentionMaskInterface.register("attnkit", untraced(BandMask.make))
AttentionInterface.register(IMPLEMENTATION, _gqa.attend)  # with no mask function, so transformers builds no masks

"""attnkit in transformers' models, for inference. docs/transformers.md is the manual.

`accelerate(model)` moves a loaded model onto a paged cache. Importing this module also lets any model take
`attn_implementation="attnkit"`, which keeps transformers' own cache.
"""

from transformers import AttentionInterface, AttentionMaskInterface

from ._accelerate import accelerate
from ._attend import attend
from ._explain import Path, explain
from ._masks import make_mask
from ._shortcuts import ACCELERATED

__all__ = ["Path", "accelerate", "explain"]

for _name in ("attnkit", ACCELERATED):
    AttentionInterface.register(_name, attend)
    AttentionMaskInterface.register(_name, make_mask)

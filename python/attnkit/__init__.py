"""The attention layer of LLM inference: paged attention, MLA, sparse MLA, and the operators that feed them."""

from ._attention import *
from ._caches import *
from ._calls import *
from ._preprocess import *
from ._sparse_inputs import *
from ._types import *

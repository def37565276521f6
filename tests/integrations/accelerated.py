"""What the tests of `accelerate` share: a model before and after, and the comparison of the two."""

import copy
from dataclasses import dataclass

import pytest
import torch
from helpers import FP16, FP32
from small_models import VOCABULARY, small_model

from attnkit.integrations.transformers import _page_table, _pools, accelerate, explain

# One of each way to attend.
KINDS = ["llama", "gpt_oss", "deepseek_v3", "deepseek_v32", "deepseek_v4"]


@pytest.fixture(autouse=True)
def small_pages(monkeypatch):
    """So that short texts cross many pages, and an unwritten row is NaN."""

    def poisoned_move(pools, kept, capacity):
        move(pools, kept, capacity)
        for pool in pools.caches:
            for part in _pools.parts(pool).values():
                part[len(kept) :].view(torch.uint8).fill_(255)

    def forget_tables():
        for edit in (_page_table.empty, _page_table.grown):
            edit.cache_clear()

    move = _pools.Pools._move
    monkeypatch.setattr(_page_table, "PAGE_SIZE", 4)
    monkeypatch.setattr(_pools.Pools, "_move", poisoned_move)
    forget_tables()
    yield
    forget_tables()


def operators(model):
    """Those of the layers' latest calls."""
    return {path.operator for path in explain(model).values()}


def reasons(model):
    return " ".join(reason for path in explain(model).values() for reason in path.reasons)


def converted(model, device, dtype):
    """A copy. As in `from_pretrained`, the rotary frequencies stay float32."""
    model = copy.deepcopy(model).to(device)
    for parameter in model.parameters():
        parameter.data = parameter.data.to(dtype)
    return model


def prompts(*lengths):
    """Padded on the left."""
    mask = torch.arange(max(lengths)).flip(0) < torch.tensor(lengths)[:, None]
    return {"input_ids": torch.randint(3, VOCABULARY, mask.shape) * mask, "attention_mask": mask.long()}


@torch.no_grad()
def logits_alone(model, tokens, mask):
    """[real tokens, vocabulary], from one pass over each request, with neither padding nor a cache."""
    texts = [text[real.bool()][None].to(model.device) for text, real in zip(tokens.cpu(), mask.cpu(), strict=True)]
    return torch.cat([model(text, use_cache=False).logits[0].float().cpu() for text in texts])


def errors(logits, exact):
    """Of each token, relative."""
    return (logits.float().cpu() - exact).norm(dim=-1) / exact.norm(dim=-1)


@dataclass
class Pair:
    own: torch.nn.Module  # unmodified, in float32 on the CPU
    ours: torch.nn.Module

    @classmethod
    def make(cls, family, backend, dtype=None, cache_dtype=None, **changes):
        """In float32 on the CPU, and float16 where that is not to be had."""
        return cls.of(small_model(family, **changes), backend, dtype, cache_dtype)

    @classmethod
    def of(cls, own, backend, dtype=None, cache_dtype=None):
        dtype = dtype or (FP16 if backend.is_cuda else FP32)
        return cls(own, accelerate(converted(own, backend.device, dtype), cache_dtype=cache_dtype))

    def __iter__(self):
        return iter((self.own, self.ours))

    @property
    def is_exact(self):
        return self.ours.dtype == FP32

    def moved(self, inputs):
        def move(x):
            return x.to(self.ours.device, self.ours.dtype if x.is_floating_point() else None)

        return {name: move(value) if torch.is_tensor(value) else value for name, value in inputs.items()}

    def assert_close(self, logits, exact):
        found = errors(logits, exact)
        assert found.isfinite().all()
        if self.is_exact:
            assert found.max() < 2e-5
        else:  # rounding changes the top-k of a few tokens, and one key of so few is a large error
            assert found.median() < 20 * torch.finfo(self.ours.dtype).eps

    def check_call(self, **inputs):
        """One call of each model. Returns both results."""
        ours, theirs = self.ours(**self.moved(inputs)), self.own(**inputs)
        self.assert_close(ours.logits.detach(), theirs.logits.detach())
        return ours, theirs

    def check_same_search(self, inputs, new_tokens, **options):
        """Both models generate. Returns both results."""
        options |= {"max_new_tokens": new_tokens, "output_logits": True, "return_dict_in_generate": True}
        ours, theirs = self.ours.generate(**self.moved(inputs), **options), self.own.generate(**inputs, **options)
        compared = None if self.is_exact else 1  # a near tie may part them
        self.assert_close(torch.stack(ours.logits[:compared]), torch.stack(theirs.logits[:compared]))
        return ours, theirs

    def generate(self, inputs, new_tokens, **options):
        """Generates with our model. Returns its result, and the unmodified model's logits for each of its tokens."""
        options |= {"max_new_tokens": new_tokens, "output_logits": True, "return_dict_in_generate": True}
        result = self.ours.generate(**self.moved(inputs), **options)
        mask = inputs["attention_mask"].repeat_interleave(options.get("num_return_sequences", 1), dim=0)
        mask = torch.cat([mask, mask.new_ones(len(mask), new_tokens - 1)], dim=1)
        texts = logits_alone(self.own, result.sequences[:, :-1], mask).split(mask.sum(1).tolist())
        return result, torch.stack([text[-new_tokens:] for text in texts])

    def check_greedy(self, inputs, new_tokens, **options):
        """Each token is the unmodified model's choice after the ones before it, so its own search gives the same."""
        result, exact = self.generate(inputs, new_tokens, **options)
        self.assert_close(torch.stack(result.logits, dim=1), exact)
        if self.is_exact:
            assert result.sequences[:, -new_tokens:].tolist() == exact.argmax(-1).tolist()
        return result


def cache_of(result):
    return result["cache"]

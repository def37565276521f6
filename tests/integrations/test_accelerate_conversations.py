"""Random conversations, step by step against the unmodified model and its own cache."""

import copy
import random

import pytest
import torch
import transformers
from accelerated import Pair
from accelerated import small_pages as small_pages
from small_models import VOCABULARY, WINDOW

pytestmark = pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")  # the name that most programs use

LONGEST_TURN = 13


def masks_that_skip_padding(mask, came_real, new):
    """Gemma's two masks, but a real token's window counts only real ones, unless one that came as real is hidden."""
    full = torch.ones(new, mask.shape[1]).tril(mask.shape[1] - new).bool() & mask[:, None]
    windowed = torch.zeros_like(full)
    for request, shown in enumerate(mask):
        skips = not (came_real[request] & ~shown).any()
        for query, column in enumerate(range(mask.shape[1] - new, mask.shape[1])):
            counted = [key for key in range(column + 1) if shown[key] or not (skips and shown[column])]
            windowed[request, query, counted[-WINDOW:]] = True
    return {"full_attention": full[:, None], "sliding_attention": (full & windowed)[:, None]}


class Conversation:
    def __init__(self, family, backend, seed):
        self.pair, self.draw = Pair.make(family, backend), random.Random(seed)
        self.pads = family != "mistral"  # without padding, its own windows are the reference
        self.skips_padding = family == "gemma3_text"
        self.caches = [transformers.DynamicCache(config=model.config) for model in self.pair]
        if self.skips_padding:
            self.caches[0] = transformers.DynamicCache()
        if (records := seed % 2) == 1:
            for cache in self.caches:
                cache.activate_past_recording(recurrent_states_to_keep=LONGEST_TURN)
        self.records, self.mask, self.came_real = records, torch.zeros(3, 0).bool(), torch.zeros(3, 0).bool()
        self.ours, self.exact = [], []

    @torch.no_grad()
    def feed(self, real):
        self.mask, self.came_real = (torch.cat([past, real], dim=1) for past in (self.mask, self.came_real))
        new = real.shape[1]
        inputs = {"input_ids": torch.randint(3, VOCABULARY, real.shape), "attention_mask": self.mask.long()}
        inputs["position_ids"] = (self.mask.cumsum(1) - 1).clamp(min=0)[:, -new:]
        self.ours.append(self.pair.ours(**self.pair.moved(inputs), past_key_values=self.caches[1]).logits.flatten(0, 1))
        if self.skips_padding:
            inputs["attention_mask"] = masks_that_skip_padding(self.mask, self.came_real, new)
        self.exact.append(self.pair.own(**inputs, past_key_values=self.caches[0]).logits.flatten(0, 1))
        if self.records:
            self.crop(self.draw.randrange(new))

    def crop(self, tokens):
        for cache in self.caches:
            cache.crop(-tokens)
        kept = self.mask.shape[1] - tokens
        self.mask, self.came_real = self.mask[:, :kept], self.came_real[:, :kept]

    def turn(self):
        length = self.draw.randint(2, LONGEST_TURN)
        padding = torch.randint(length, (len(self.mask), 1)) * self.pads
        self.feed((torch.arange(length) >= padding).flip([1] if self.draw.random() < 0.3 else []))

    def answer(self):
        """Some rows end early. Their filler is cached as real, and hidden from then on."""
        steps = self.draw.randint(1, 10)
        for _ in range(steps):
            self.feed(torch.ones(len(self.mask), 1).bool())
            if self.draw.random() < 0.2:
                self.reorder(len(self.mask))
        if self.draw.random() < 0.5:
            self.mask[self.draw.randrange(len(self.mask)), -self.draw.randint(1, steps) :] = False

    def change_the_mask(self):
        self.mask = (
            self.mask ^ (torch.rand(self.mask.shape) < 0.1) if self.draw.random() < 0.5 else self.came_real.clone()
        )

    def reorder(self, requests=None):
        chosen = torch.randint(len(self.mask), (requests or self.draw.randint(1, 4),))
        for cache, model in zip(self.caches, self.pair, strict=True):
            cache.reorder_cache(chosen.to(model.device))
        self.mask, self.came_real = self.mask[chosen], self.came_real[chosen]

    def fork(self):
        """The twin that is left behind goes on too, and must disturb nothing."""
        twin, self.caches[1] = self.caches[1], copy.deepcopy(self.caches[1])
        with torch.no_grad():
            inputs = {"input_ids": torch.full((len(self.mask), 2), 3)}
            self.pair.ours(**self.pair.moved(inputs), past_key_values=twin)

    def read(self):
        for own, ours in zip(*(cache.layers for cache in self.caches), strict=True):
            if getattr(ours, "keys", None) is not None:
                self.pair.assert_close(ours.values.flatten(), own.values[:, :, -ours.values.shape[2] :].flatten())


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(
    "family", ["llama", "mistral", "gemma3_text", "deepseek_v3", "deepseek_v32", "qwen3_5_text", "falcon_h1"]
)
def test_a_random_conversation(family, seed, best_backend):
    torch.manual_seed(seed)
    talk = Conversation(family, best_backend, seed)
    talk.turn()
    events = [talk.turn, talk.turn, talk.answer, talk.answer, talk.reorder, talk.fork, talk.read]
    if family != "deepseek_v32":  # whose own indexer loses the keys of hidden tokens, so that their scores tie
        events.append(talk.change_the_mask)
    for event in talk.draw.choices(events, k=14):
        event()
        assert talk.caches[1].get_seq_length() == talk.mask.shape[1]
    talk.pair.assert_close(torch.cat(talk.ours), torch.cat(talk.exact))

"""attnkit.compat.flash_attn's bert_padding and layers.rotary."""

import numpy as np
import pytest
import torch
from compat_helpers import call, rotated
from helpers import BF16, FP32, ints, offsets, randn, refused, to_device

from attnkit.compat.flash_attn import bert_padding
from attnkit.compat.flash_attn.layers import rotary

MASK = [[0, 1, 1, 0], [0, 0, 0, 0], [1, 0, 1, 1]]  # padding on the left, everywhere and in the middle


@pytest.mark.parametrize("dtype", ["bool", "int64", "float32"])
@pytest.mark.parametrize("library", [torch, np], ids=["torch", "numpy"])
def test_unpad_input_and_pad_input(library, dtype):
    states, mask = library.arange(1, 25).reshape(3, 4, 2), library.asarray(MASK, dtype=getattr(library, dtype))
    rows, indices, starts, longest, used = bert_padding.unpad_input(states, mask)
    assert rows.tolist() == [[3, 4], [5, 6], [17, 18], [21, 22], [23, 24]]
    assert (indices.tolist(), starts.tolist(), longest, used.tolist()) == (
        [1, 2, 8, 10, 11],
        [0, 2, 2, 5],
        3,
        [2, 0, 3],
    )
    assert (indices.dtype, starts.dtype, used.dtype, type(longest)) == (
        library.int64,
        library.int32,
        library.int32,
        int,
    )
    assert (bert_padding.pad_input(rows, indices, 3, np.int64(4)) == states * library.asarray(MASK)[..., None]).all()

    unused = library.asarray([[0, 0, 0, 1], [1, 0, 0, 0], [0, 0, 0, 0]])
    _, indices, starts, _, used = bert_padding.unpad_input(states, mask, unused)
    assert (indices.tolist(), starts.tolist(), used.tolist()) == ([1, 2, 3, 4, 8, 10, 11], [0, 3, 4, 7], [2, 0, 3])


def test_concatenated_sequences_and_plain_indexing():
    states = torch.arange(12).view(3, 4)
    lengths = ints([[2, 1, 0, 0], [0, 0, 0, 0], [4, 0, 0, 0]])
    rows, indices, starts, longest = bert_padding.unpad_input_for_concatenated_sequences(states, lengths)
    assert rows.tolist() == indices.tolist() == [0, 1, 2, 8, 9, 10, 11]
    assert (starts.tolist(), longest) == ([0, 2, 3, 7], 4)
    chosen, whole = bert_padding.index_first_axis_residual(states, ints([2, 0]))
    assert chosen[:, 0].tolist() == [8, 0] and whole is states
    assert bert_padding.index_put_first_axis(chosen, ints([0, 2]), 3)[:, 1].tolist() == [9, 0, 1]


def test_padding_passes_gradients_on():
    states = torch.ones(3, 4, 2, requires_grad=True)
    rows, indices, *_ = bert_padding.unpad_input(states, ints(MASK))
    bert_padding.pad_input(rows, indices, 3, 4).sum().backward()
    assert states.grad[..., 0].tolist() == MASK


def test_padding_refuses_what_would_pick_the_wrong_rows():
    states = torch.zeros(3, 4, 2)
    with refused("attention_mask"):
        bert_padding.unpad_input(states, ints(MASK)[:, :3])
    with refused("attention_mask_in_length"):
        bert_padding.unpad_input_for_concatenated_sequences(states, 2 * ints(MASK))
    with refused("indices", "^pad_input: "):
        bert_padding.pad_input(states[0, :1], ints([0, 1]), 3, 4)


def tables():
    """Multiples of 1/4 keep the rotation exact in float32, so results can be compared bit for bit."""
    return (torch.randint(-4, 5, (2, 12, 8)) / 4).to(BF16)


def turned(x, cos, sin, shifts, interleaved):
    shifts = torch.as_tensor(shifts).expand(len(x))
    return torch.stack(
        [rotated(own, cos, sin, at + torch.arange(len(own)), interleaved) for own, at in zip(x, shifts, strict=True)]
    )


@pytest.mark.parametrize("shifts", [0, 7, np.int64(2), ints([7, 1])], ids=str)
@pytest.mark.parametrize("interleaved", [False, True])
def test_rotations(best_backend, interleaved, shifts):
    (cos, sin), (cos_k, sin_k), qkv = tables(), tables(), randn(2, 5, 3, 4, 24)
    q, k, v = qkv.unbind(2)
    options = {"interleaved": interleaved, "seqlen_offsets": shifts}
    new_q, new_k = (turned(x, cos, sin, shifts, interleaved) for x in (q, k))

    def check(function, x, expected, in_place=True, **more):
        given = x.clone().to(best_backend.device)
        result = call(best_backend, function, given, cos, sin, **options, **more)
        assert (result is given) == in_place
        assert torch.equal(result.cpu(), expected) and torch.equal(given.cpu(), expected if in_place else x)

    check(rotary.apply_rotary_emb, q, new_q, in_place=False)
    check(rotary.apply_rotary_emb, q, new_q, inplace=True)
    ragged, expected = (torch.cat([x[0, :2], x[1]]) for x in (q, new_q))
    check(rotary.apply_rotary_emb, ragged, expected, in_place=False, cu_seqlens=offsets([2, 5]), max_seqlen=5)
    check(rotary.apply_rotary_emb_kv_, qkv[:, :, 1:], torch.stack([new_k, v], 2))
    own_k = turned(k, cos_k, sin_k, shifts, interleaved)
    check(rotary.apply_rotary_emb_qkv_, qkv, torch.stack([new_q, own_k, v], 2), cos_k=cos_k, sin_k=sin_k)
    grouped, expected = (torch.cat([x, y[:, :, :2], v[:, :, :2]], 2) for x, y in ((q, k), (new_q, new_k)))
    check(rotary.apply_rotary_emb_qkv_, grouped, expected, num_heads_q=4)


@pytest.mark.parametrize("dtype", [BF16, FP32])
def test_rotation_by_angles_that_are_looked_up(best_backend, dtype):
    (cos, sin), x = tables().to(dtype), randn(2, 5, 3, 24)
    shared = call(best_backend, rotary.apply_rotary_emb_torch, x, cos[:5], sin[:5])
    own = call(best_backend, rotary.apply_rotary_emb_torch, x, cos[:10].view(2, 5, 8), sin[:10].view(2, 5, 8), True)
    assert torch.equal(shared.cpu(), turned(x.to(dtype), cos, sin, 0, False)) and shared.dtype == dtype
    assert torch.equal(own.cpu(), turned(x.to(dtype), cos, sin, [0, 5], True))


@pytest.mark.parametrize(
    ("argument", "changes"),
    [
        ("seqlen_offsets", {"seqlen_offsets": 8}),
        ("seqlen_offsets", {"seqlen_offsets": ints([0, 8])}),
        ("seqlen_offsets", {"seqlen_offsets": ints([0])}),
        ("num_heads_q", {"num_heads_q": None}),
        ("num_heads_q", {"num_heads_q": 3}),
        ("sin_k", {"sin_k": randn(12, 4)}),
        ("cos_k", {"cos_k": randn(12, 13), "sin_k": randn(12, 13)}),
    ],
)
def test_a_refused_rotation_changes_nothing(best_backend, argument, changes):
    qkv = to_device(randn(2, 5, 8, 24), best_backend.device)
    with refused(argument, "^apply_rotary_emb_qkv_: ", untouched=[qkv]):
        call(
            best_backend,
            rotary.apply_rotary_emb_qkv_,
            qkv,
            *tables(),
            **{"num_heads_q": 4} | changes,
            check_values=True,
        )

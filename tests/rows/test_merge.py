import math

import numpy as np
import pytest
import torch
from helpers import BF16, FP16, FP32, bits, poisoned, randn, refused, to_device

import attnkit
from attnkit import reference
from attnkit.reference._tolerance import expect

pytestmark = pytest.mark.emulated


def merge(backend, outs, lses, **options):
    outs, lses, options = to_device((outs, lses, options), backend.device)
    out, lse = attnkit.merge_attention(outs, lses, return_lse=True, context=backend.context(), **options)
    return out.cpu(), lse.cpu()


def assert_merged(result, outs, lses):
    out, lse = reference.merge_attention(outs, lses, return_lse=True)
    np.testing.assert_allclose(result[0].double(), out, rtol=torch.finfo(result[0].dtype).eps / 2, atol=4e-6)
    np.testing.assert_allclose(result[1], lse, rtol=2**-22, atol=2e-6)


@pytest.mark.parametrize(
    ("parts", "shape", "dtype"),
    [
        (1, (3, 2, 64), BF16),
        (2, (5, 3, 1), FP32),
        (2, (2, 3, 4, 128), FP16),
        (3, (7, 5, 77), BF16),
        (9, (2, 3, 576), FP32),
        (64, (2, 2, 40), BF16),
    ],
)
def test_matches_the_reference(backend, parts, shape, dtype):
    outs, lses = randn(parts, *shape, dtype=dtype), torch.randn(parts, *shape[:-1]) * 3
    result = merge(backend, outs, lses)
    assert result[0].dtype == dtype
    assert_merged(result, outs, lses)


def test_parts_may_differ_in_type_and_strides(backend):
    outs = [
        randn(3, 4, 40).transpose(0, 1),
        randn(4, 3, 80, dtype=FP32)[..., ::2],
        randn(4, 3, 41, dtype=FP16)[..., 1:],
    ]
    lses = [torch.randn(3, 4).T, torch.randn(4, 3), torch.randn(4, 1).expand(4, 3)]
    result = merge(backend, outs, lses, out=poisoned((40, 3, 4), FP32).permute(2, 1, 0), lse=poisoned((3, 4), FP32).T)
    assert_merged(result, outs, lses)


def test_empty_parts_are_never_read(backend):
    values, nothing = randn(4, 1, 32), poisoned((4, 1, 32), BF16)
    values[2:] = math.nan
    lses = [torch.tensor([[-math.inf], [math.inf], [-math.inf], [math.inf]]), torch.tensor([[1.0], [-7e4], [0], [0]])]
    lses[1][2:] = -math.inf
    out, lse = merge(backend, [nothing, values], lses, out=nothing.clone(), lse=poisoned((4, 1), FP32))
    assert torch.equal(out, values.nan_to_num(0))
    assert torch.equal(lse, lses[1])


def test_distant_lses_do_not_overflow_and_nan_shows(backend):
    outs, lses = randn(2, 3, 1, 16, dtype=FP32), torch.tensor([[[1e4], [-3e38], [0]], [[-1e4], [3e38], [math.nan]]])
    out, lse = merge(backend, outs, lses)
    assert torch.equal(out[:2], torch.stack([outs[0, 0], outs[1, 1]]))
    assert torch.equal(lse[:2], torch.tensor([[1e4], [3e38]]))
    assert out[2].isnan().all() and lse[2].isnan().all()


def test_accumulates_into_the_first_part(backend):
    outs, lses = randn(3, 6, 4, 576, dtype=FP32), torch.randn(3, 6, 4)
    parts, part_lses = outs.clone().to(backend.device), lses.clone().to(backend.device)
    merge(backend, parts, part_lses, out=parts[0], lse=part_lses[0])
    assert_merged((parts[0].cpu(), part_lses[0].cpu()), outs, lses)


def test_attention_over_3072_and_64_keys_merges_into_that_over_all(backend):
    q, k, v = to_device([randn(1, 1, 2, 64), randn(1, 3136, 1, 64), randn(1, 3136, 1, 64)], backend.device)
    sinks = torch.tensor([7.0, -1.0], device=backend.device)

    def attend(keys, **options):
        out = q.new_empty(q.shape, dtype=FP32)
        return attnkit.attention(
            q, k[:, keys], v[:, keys], out=out, return_lse=True, context=backend.context(), **options
        )

    out, lse = merge(backend, *zip(attend(slice(3072)), attend(slice(3072, None), sinks=sinks), strict=True))
    expect(attnkit.attention, q, k, v, sinks=sinks).check(out, lse)


def test_many_tokens_give_the_same_bits_on_any_number_of_threads(backend):
    if backend.kind == "emulator":
        pytest.skip("65600 tokens take the emulator too long")
    outs, lses = to_device([randn(2, 65600, 1, 8), torch.randn(2, 65600, 1)], backend.device)
    one, seven = (
        attnkit.merge_attention(outs, lses, return_lse=True, context=backend.context(threads=n)) for n in (1, 7)
    )
    assert torch.equal(bits(one[0]), bits(seven[0]))
    assert_merged((seven[0].cpu(), seven[1].cpu()), outs, lses)


def test_no_tokens(backend):
    out, lse = merge(backend, randn(2, 0, 3, 8), torch.zeros(2, 0, 3))
    assert (out.shape, lse.shape) == ((0, 3, 8), (0, 3))


def test_bad_arguments_are_refused_by_name(best_backend):
    outs, lses, out = to_device([randn(65, 2, 3, 8), torch.zeros(65, 2, 3), randn(2, 3, 8)], best_backend.device)
    for argument, parts, part_lses, options in [
        ("outs", [], [], {}),
        ("outs", outs, lses, {}),
        ("lses", outs[:2], lses[:3], {}),
        ("outs[0]", outs[:2, 0], lses[:2, 0], {}),
        ("outs[1]", [outs[0], outs[1, :1]], lses[:2], {}),
        ("lses[1]", outs[:2], [lses[0], lses[1].T], {}),
        ("lses[0]", outs[:2], lses[:2].half(), {}),
        ("out", outs[:2], lses[:2], {"out": outs[1]}),
        ("out", outs[:2], lses[:2], {"out": out[..., :4]}),
        ("lse", outs[:2], lses[:2], {"lse": lses[1]}),
    ]:
        with refused(argument, untouched=[out, outs, lses]):
            attnkit.merge_attention(parts, part_lses, **{"out": out} | options)

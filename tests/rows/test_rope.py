"""rope and hadamard."""

import numpy as np
import pytest
import torch
from helpers import BF16, FP16, FP32, bits, ints, poisoned, randn, refused, to_device

import attnkit
from attnkit import Pairing, reference
from attnkit._arrays import dtype_of
from attnkit.reference._tolerance import assert_within, roundoff

pytestmark = pytest.mark.emulated


def tables(*shape, dtype=FP32):
    angles = torch.rand(shape) * 7
    return angles.cos().to(dtype), angles.sin().to(dtype)


def assert_rounded_once(out, expected):
    largest = np.abs(expected).max(axis=-1, keepdims=True, initial=0)
    assert_within("out", out, expected, roundoff(dtype_of(out)) * np.abs(expected) + 2.0**-21 * largest + 2.0**-24)


def check_rope(backend, *args, **options):
    expected = reference.rope(*args, **options)
    args, options = to_device((args, options), backend.device)
    out = attnkit.rope(*args, **options, context=backend.context())
    assert_rounded_once(out, expected)
    return out


@pytest.mark.parametrize("pairing", Pairing)
@pytest.mark.parametrize("leading", [False, True])
@pytest.mark.parametrize(
    ("width", "pairs", "dtype"),
    [(512, 32, BF16), (128, 64, FP16), (72, 8, FP32), (37, 11, BF16), (2, 1, FP32), (8, 0, FP16), (4096, 1028, BF16)],
)
def test_rope_matches_the_reference(backend, pairing, leading, width, pairs, dtype):
    x, positions = randn(5, 3, width, dtype=dtype), ints([3, 0, 9, 9, 1])
    options = {"pairing": pairing, "leading": leading, "inverse": width in (128, 37)}
    check_rope(backend, x, *tables(10, pairs, dtype=FP32 if leading else dtype), positions, **options)


def test_a_quarter_turn_shows_each_pairing(backend):
    x, cos, sin = to_device((torch.arange(1.0, 7)[None], torch.zeros(1, 2), torch.ones(1, 2)), backend.device)

    def turned(**options):
        return attnkit.rope(x, cos, sin, context=backend.context(), **options)[0].tolist()

    assert turned() == [1, 2, -4, 3, -6, 5]
    assert turned(inverse=True) == [1, 2, 4, -3, 6, -5]
    assert turned(pairing=Pairing.HALVES, leading=True) == [-3, -4, 1, 2, 5, 6]


@pytest.mark.parametrize(
    ("shape", "token_axes"),
    [((7,), (7,)), ((2, 3), (2, 3)), ((2, 3, 4), (2, 3)), ((2, 3, 4), (1, 3)), ((0, 4), (0,)), ((300, 3), (300,))],
)
def test_rope_takes_positions_or_each_tokens_own_angles(backend, shape, token_axes):
    x, (cos, sin), positions = randn(*shape, 80), tables(50, 16), torch.randint(50, token_axes)
    by_position = check_rope(backend, x, cos, sin, positions)
    assert torch.equal(bits(by_position), bits(check_rope(backend, x, cos[positions], sin[positions])))


@pytest.mark.parametrize("pairing", Pairing)
@pytest.mark.parametrize("step", [1, 2])
def test_rope_in_place_on_a_slice_leaves_the_rest(backend, pairing, step):
    packed = randn(4, 3, 5, 96 * step).to(backend.device)
    before = packed.clone()
    x, fused = packed[:, 1, :, ::step], torch.cat(tables(9, 16), dim=1)
    check_rope(backend, x, fused[:, :16], fused[:, 16:], ints([8, 2, 5, 1]), pairing=pairing, out=x)
    x[..., -32:] = before[:, 1, :, ::step][..., -32:]
    assert torch.equal(bits(packed), bits(before))


def test_rope_converts_to_the_type_of_out(backend):
    check_rope(backend, randn(3, 2, 64), *tables(3, 8), out=poisoned((3, 2, 64), FP32))


def test_rope_of_65536_tokens(backend):
    if backend.kind == "emulator":
        pytest.skip("too large to emulate")
    check_rope(backend, randn(65536, 16), *tables(65536, 8))


def test_cuda_clamps_positions_outside_the_table(backend):
    if not backend.is_cuda:
        pytest.skip("the CPU refuses them")
    x, (cos, sin) = randn(3, 16), tables(4, 8)
    arguments = to_device((x, cos, sin, ints([-1, 4, 2**40], torch.int64)), backend.device)
    assert_rounded_once(attnkit.rope(*arguments, context=backend.context()), reference.rope(x, cos, sin, [0, 3, 3]))


@pytest.mark.parametrize(
    ("argument", "change"),
    [
        ("positions", {"positions": ints([0, 1, 5])}),
        ("positions", {"positions": ints([0, -1, 2])}),
        ("positions", {"positions": ints([0, 1])}),
        ("positions", {"positions": torch.zeros(3)}),
        ("cos", {"positions": None}),
        ("cos", {"cos": torch.ones(5, 9), "sin": torch.ones(5, 9)}),
        ("cos", {"cos": torch.ones(0, 4), "sin": torch.ones(0, 4)}),
        ("sin", {"sin": torch.ones(5, 3)}),
        ("sin", {"sin": None}),
        ("x", {"x": torch.ones(1, 3, 2, 16)}),
        ("x", {"x": torch.ones(3, 2, 16, dtype=torch.float64)}),
        ("out", {"x": torch.ones(3, 2, 8)}),
        ("pairing", {"pairing": "halves"}),
    ],
)
def test_rope_refuses(best_backend, argument, change):
    good = {"x": randn(3, 2, 16), "cos": torch.ones(5, 4), "sin": torch.ones(5, 4), "positions": ints([0, 1, 4])}
    arguments = to_device(good | {"out": randn(3, 2, 16)} | change, best_backend.device)
    with refused(argument, untouched=[arguments["out"]]):
        attnkit.rope(**arguments, context=best_backend.context(check_values=True))


@pytest.mark.parametrize("width", [2**n for n in range(11)])
@pytest.mark.parametrize(("dtype", "step"), [(BF16, 1), (FP32, 1), (FP16, 2)])
def test_hadamard_matches_the_reference(backend, width, dtype, step):
    x = to_device(randn(3, 3, width * step, dtype=dtype)[..., ::step], backend.device)
    expected = reference.hadamard(x)
    assert_rounded_once(attnkit.hadamard(x, context=backend.context()), expected)
    assert_rounded_once(attnkit.hadamard(x, out=x, context=backend.context()), expected)


@pytest.mark.parametrize("shape", [(), (0,), (2, 3, 50)])
def test_hadamard_is_its_own_inverse(backend, shape):
    x = torch.randn(*shape, 128).to(backend.device)
    assert_rounded_once(attnkit.hadamard(attnkit.hadamard(x, context=backend.context())), x.cpu().double().numpy())


@pytest.mark.parametrize("shape", [(3, 96), (3, 2048), (3, 0), (1, 1, 1, 1, 4), ()])
def test_hadamard_refuses(best_backend, shape):
    with refused("x"):
        attnkit.hadamard(torch.ones(shape, device=best_backend.device))

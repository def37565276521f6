"""Calls that must reach the wgmma kernels, in shapes that make a block reuse its barriers across units."""

import os
import subprocess
import sys
from functools import partial

import pytest
from attention_cases import SINKS, gqa, mla, sparse
from helpers import FP8, FP16

import attnkit
from attnkit import Format, _native
from attnkit._bench import depth, runner
from attnkit._bench.device import Device

UNEVEN = [70, 0, 1, 200, 64, 129, 0, 0, 33, 65, 128, 5, 90, 17]


def two_streams(cache, **options):
    recent = {"kv_lens": UNEVEN, "window": (69, 0), "cache": cache}
    return sparse(recent, {"kv_lens": UNEVEN[::-1], "topk": 70, "invalid": 0.2, "cache": cache}, sinks=SINKS, **options)


prefill = partial(gqa, heads=2, kv_heads=1, causal=True, page_size=7)
CASES = {
    "64x512": partial(two_streams, None, heads=40),
    "64x512_fp8": partial(two_streams, {"dtype": Format.FP8_V4}, heads=64),
    "64x576": partial(mla, [700, 3, 0, 70], [2, 3, 1, 1], heads=40, causal=True, page_size=5),
    "64x576 apart": partial(mla, [600], heads=64, rope=64, cache={"rope": 64}, dtype=FP16),
    "64x576_fp8": partial(mla, [2100], heads=64, cache={"dtype": Format.FP8_V32}, batch_invariant=True),
    "64x576_fp8 plain": partial(mla, [300, 65], heads=128, cache={"dtype": FP8, "scale": "token"}, dtype=FP16),
    "128x64": partial(prefill, [800], [700], width=64),
    "128x128": partial(prefill, [900, 0, 130], [70, 20, 130], width=128, window=(500, 0), sinks=SINKS),
    "128x192": partial(prefill, [300], [150], width=192, value_width=128, addressing="dense", form="batched"),
    "128x256": partial(prefill, [400], [70], width=256, dtype=FP16),
}


@pytest.fixture
def hopper(best_backend):
    if best_backend.kernel_set != "sm90":
        pytest.skip("needs the emulator, or a Hopper GPU and ATTNKIT_CUDA_KERNELS=sm90")
    return Device(attnkit.devices()[1])


@pytest.mark.parametrize("multiprocessors", [pytest.param(2, marks=pytest.mark.emulated), 0], ids=["few", "all"])
@pytest.mark.parametrize("name", CASES)
def test_wgmma_kernel(hopper, best_backend, name, multiprocessors):
    case = CASES[name]()
    assert attnkit.describe(case.operator, **case.on(best_backend)).kernel == f"sm90/wgmma_{name.split()[0]}"
    with hopper.limited_to(multiprocessors):
        case.check(best_backend)


DEEP = {case.name.removeprefix("deep-"): case for case in depth.checks("cuda")}
STREAMED = ["preprocess-float-3", "preprocess-int8-3"]  # their kernel has no ring


@pytest.mark.emulated
@pytest.mark.parametrize("name", [name for name in DEEP if name not in STREAMED])
def test_verify_goes_deep_on_a_whole_card(hopper, name, monkeypatch):
    """The emulator counts. It leaves out the run on all multiprocessors, which is the shallow one."""
    if hopper.info.name != "emulator":
        pytest.skip("only the emulator has counters; `attnkit verify` runs these cases on a card")
    run_and_check, runs = runner._run_and_check, []

    def all_but_the_first(*arguments):
        runs.append(runs and run_and_check(*arguments))

    monkeypatch.setattr(runner, "_run_and_check", all_but_the_first)
    _native.emulator_take_counters()
    with hopper.limited_to(0):
        (result,) = runner.verify(hopper, DEEP[name], ["sm90"], threads=0)
    counted = _native.emulator_take_counters()
    assert result.failure is None and result.error > 0
    if name.startswith("preprocess"):
        assert counted.barrier_rounds >= 3
        assert 128 in counted.tile_rows  # k_up's, which only the fused absorption loads
    elif name.endswith(("llama-decode", "decode-16")):
        assert counted.copy_groups >= 12
    else:
        assert "wgmma" in result.kernels[0]
        assert counted.barrier_rounds >= 3  # so every barrier's parity has come back
    assert counted.rescales > 0 or name.startswith("preprocess")


@pytest.mark.emulated
def test_a_whole_card_alone_leaves_the_rings_unused(hopper):
    if hopper.info.name != "emulator":
        pytest.skip("only the emulator has counters")
    assert _native.bench.gpu_facts(0)["multiprocessors"] == 132
    case = DEEP["v4"]
    (call,) = case.build(hopper, **case.shape | {"tokens": 2}).calls
    _native.emulator_take_counters()
    with hopper.limited_to(0):
        call.operator(*call.args, **call.kwargs)
    counted = _native.emulator_take_counters()
    assert (counted.barrier_rounds, counted.rescales) == (0, 0)


@pytest.mark.emulated
@pytest.mark.parametrize(
    ("variable", "default"), [("", "sm80"), ("sm90", "sm90"), ("sm80_99k", "sm80_99k"), ("x", None)]
)
def test_the_hopper_kernels_run_only_on_request(hopper, variable, default):
    program = """
import attnkit
from attnkit._device_array import DeviceArray
x = DeviceArray.empty((1, 4), "float16", 0)
print(attnkit.devices()[1].kernel_sets[0], attnkit.describe(attnkit.hadamard, x).kernel.partition("/")[0])
"""
    environment = os.environ | {"ATTNKIT_CUDA_KERNELS": variable}
    run = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True)
    assert run.stdout.split() == [default, default] if default else 'ATTNKIT_CUDA_KERNELS is "x"' in run.stderr

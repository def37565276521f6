"""Calls that must reach the wgmma kernels, in shapes that make a block reuse its barriers across units."""

import os
import subprocess
import sys
from functools import partial

import pytest
from attention_cases import SINKS, gqa, mla, sparse
from helpers import FP8, FP16

import attnkit
from attnkit import Format

pytestmark = pytest.mark.emulated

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


@pytest.mark.parametrize("name", CASES)
def test_wgmma_kernel(best_backend, name):
    if best_backend.kernel_set != "sm90":
        pytest.skip("needs the emulator, or a Hopper GPU and ATTNKIT_CUDA_KERNELS=sm90")
    case = CASES[name]()
    assert attnkit.describe(case.operator, **case.on(best_backend)).kernel == f"sm90/wgmma_{name.split()[0]}"
    case.check(best_backend)


@pytest.mark.parametrize(
    ("variable", "default"), [("", "sm80"), ("sm90", "sm90"), ("sm80_99k", "sm80_99k"), ("x", None)]
)
def test_the_hopper_kernels_run_only_on_request(best_backend, variable, default):
    if best_backend.kernel_set != "sm90":
        pytest.skip("needs the emulator, or a Hopper GPU and ATTNKIT_CUDA_KERNELS=sm90")
    program = """
import attnkit, numpy
from attnkit._device_array import DeviceArray
emulated = attnkit.devices()[1].name == "emulator"
x = numpy.ones((1, 4), "float16") if emulated else DeviceArray.empty((1, 4), "float16", 0)
print(attnkit.devices()[1].kernel_sets[0], attnkit.describe(attnkit.hadamard, x).kernel.partition("/")[0])
"""
    environment = os.environ | {"ATTNKIT_CUDA_KERNELS": variable}
    run = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True)
    assert run.stdout.split() == [default, default] if default else 'ATTNKIT_CUDA_KERNELS is "x"' in run.stderr

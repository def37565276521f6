"""How attention is called: plans, describe, workspaces, array libraries, threads and memory."""

import dataclasses
import subprocess
import sys
import textwrap
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from attention_cases import SINKS, Recipe, for_each, gqa, mla, same_bits, sparse
from helpers import BF16, FP8, FP16, FP32, INT8, bits, ints, poisoned, randn, refused

import attnkit
from attnkit import Cache, Format, KeyStream, Layout
from attnkit.reference._arrays import to_numpy

CSA = {"kv_lens": [800, 9, 70], "window": (127, 0)}, {"kv_lens": [200, 2, 17], "ratio": 4, "causal": True, "topk": 64}
CALLS = {
    "paged": Recipe(gqa, [600, 9, 70], [1, 3, 2], heads=3, kv_heads=1, causal=True, emulated=True),
    "paged-one-request": Recipe(gqa, [3000], width=128),
    "ragged": Recipe(gqa, [600, 9, 70], [100, 9, 2], addressing="ragged", causal=True, sample=20),
    "mla": Recipe(mla, [2000, 9, 70], heads=64),
    "sparse": Recipe(sparse, *CSA, [1, 3, 2], heads=64, sinks=SINKS),
}


def converted(value, convert):
    """`value` with every tensor in it converted."""
    if isinstance(value, dict):
        return {name: converted(item, convert) for name, item in value.items()}
    if isinstance(value, Cache | KeyStream):
        return dataclasses.replace(value, **converted(vars(value), convert))
    return convert(value) if isinstance(value, torch.Tensor) else value


def needs_host_arrays(backend):
    if backend.kind == "cuda":
        pytest.skip("NumPy arrays are on the host")


def run_python(source):
    result = subprocess.run([sys.executable, "-c", textwrap.dedent(source)], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


@for_each(CALLS)
def test_a_call_gives_the_same_bits_again_with_its_own_workspace_and_with_a_plan(recipe, backend):
    case = recipe.build()
    first = case.check(backend)
    out, lse = case.operator(**case.on(backend), return_lse=True)
    assert (out.dtype, lse.dtype, out.device) == (BF16, FP32, backend.device)
    assert same_bits(first[:2], (out, lse))

    plan = attnkit.make_plan(case.operator, **case.on(backend))
    assert plan.shape == (attnkit.describe(case.operator, **case.on(backend)).plan_size,)
    before = bits(plan)
    assert same_bits(first, case.but(plan=plan).run(backend, check_values=True))
    assert torch.equal(bits(plan), before)


@pytest.mark.emulated
def test_one_plan_serves_every_layer_and_is_refilled_for_the_next_step(backend):
    def layer(lengths):
        case = gqa(lengths, [2, 1], heads=3, kv_heads=1, causal=True)
        table = case.arguments["page_table"]
        return case.but(page_table=torch.nn.functional.pad(table, (0, 30 - table.shape[1]), value=-1))

    plan = None
    for lengths in ([300, 5], [7, 420]):
        previous, plan = plan, attnkit.make_plan(attnkit.paged_attention, **layer(lengths).on(backend), plan=plan)
        assert previous is None or plan is previous
        for _ in range(2):
            layer(lengths).but(plan=plan).check(backend, check_values=True)


def test_a_sparse_plan_serves_other_indices(backend):
    plan = attnkit.make_plan(attnkit.sparse_mla_attention, **sparse(*CSA).on(backend))
    sparse(*CSA, sinks=SINKS).but(plan=plan).check(backend, check_values=True)


@pytest.mark.emulated
def test_a_stale_or_spoilt_plan_is_refused_or_harmless(backend):
    case = gqa([500, 5], [1, 3], heads=3, kv_heads=1)
    stale = attnkit.make_plan(
        case.operator, **case.but(kv_lens=ints([5, 500]), cu_seqlens_q=ints([0, 4, 4])).on(backend)
    )
    for plan in (stale, torch.randint_like(stale, -(2**31), 2**31 - 1), torch.randint_like(stale, 0, 9)):
        out = poisoned((4, 3, 64), BF16, backend.device)
        with refused("plan", untouched=[out]):
            case.operator(**case.on(backend, check_values=True), plan=plan, out=out)
        if backend.is_cuda:
            case.but(plan=plan).run(backend)  # which checks the guards


@pytest.mark.emulated
def test_planning_and_describing_write_no_output_and_read_no_table(best_backend):
    case = gqa([500, 5])
    arguments = case.on(best_backend, check_values=True) | {"out": poisoned((2, 6, 64), BF16, best_backend.device)}
    info = attnkit.describe(case.operator, **arguments)
    assert info.kernel.startswith(f"{best_backend.kernel_set}/") and info.plan_size > 0
    arguments["page_table"].fill_(-1)
    attnkit.make_plan(case.operator, **arguments)
    arguments["kv_lens"].fill_(-1)
    assert attnkit.describe(case.operator, **arguments) == info
    assert arguments["out"].isnan().all()


def test_describe_names_the_kernel_set_and_the_default_is_the_best(backend, best_backend):
    arguments = mla([70]).on(backend)
    assert attnkit.describe(attnkit.mla_attention, **arguments).kernel.startswith(f"{backend.kernel_set}/")
    device = next(d for d in attnkit.devices() if best_backend.kernel_set in d.kernel_sets)
    default = attnkit.describe(attnkit.mla_attention, **arguments | {"context": None})
    assert default.kernel.startswith(f"{device.kernel_sets[0]}/")


def cpu_sets_under(cap):
    source = f"""
        import os
        os.environ["ATTNKIT_CPU_ISA"] = {cap!r}
        import attnkit
        try:
            print(*attnkit.devices()[0].kernel_sets)
        except attnkit.ArgumentError as error:
            print(error)
    """
    return run_python(source).split()


def test_the_environment_names_the_default_cpu_set_and_hides_later_ones():
    everything = cpu_sets_under("")
    for cap in everything:
        usable = cpu_sets_under(cap)
        assert usable[0] == cap
        assert cap != "avx2" or usable == ["avx2", "portable"]
    assert '"avx3",' in cpu_sets_under("avx3")


def test_only_intel_widens_bfloat16_in_preference_to_its_dot_product():
    sets = [name for name in cpu_sets_under("") if name != "amx"]
    if "avx512_bf16" not in sets:
        pytest.skip("this processor has no AVX512-BF16")
    assert sets[0] == ("avx512_vnni" if "GenuineIntel" in Path("/proc/cpuinfo").read_text() else "avx512_bf16")


@pytest.mark.emulated
def test_a_workspace_of_any_alignment_and_type(backend):
    case = CALLS["paged"].build()
    size = attnkit.describe(case.operator, **case.on(backend)).workspace_bytes
    for dtype in (torch.uint8, FP32):
        workspace = poisoned([-(-size // dtype.itemsize) + 1], dtype, backend.device)[1:]
        case.expected.check(case.operator(**case.on(backend, workspace=workspace)))


@for_each(CALLS)
def test_int64_lengths_tables_and_indices(recipe, backend):
    case = recipe.build()
    wide = converted(case.arguments, lambda tensor: tensor.long() if tensor.dtype == torch.int32 else tensor)
    assert same_bits(case.run(backend), case.but(**wide).run(backend))


@pytest.mark.parametrize("layout", Layout)
def test_a_cache_of_one_head_may_leave_the_axis_out(layout, backend):
    case = mla([70, 3], cache={"layout": layout})
    flat = Cache(case.arguments["cache"].data.squeeze(2 if layout is Layout.BSND else 1), layout=layout)
    assert same_bits(case.check(backend), case.but(cache=flat).run(backend))


def test_every_way_to_give_one_scale(backend):
    case = gqa([70, 3], cache={"dtype": INT8, "scale": "tensor"})
    keys = case.arguments["k_cache"]
    number = torch.tensor(keys.scale)
    in_int64 = number.view(torch.int32).long() + (7 << 32)  # the high half is ignored
    for scale in (number, number[None], number.expand(2), number.expand(2, 64), in_int64, in_int64.expand(2, 64)):
        case.expected.check(*case.but(k_cache=Cache(keys.data, scale=scale)).run(backend))
    for on_host in (number, np.float32(keys.scale)):
        arguments = case.on(backend)
        case.expected.check(case.operator(**arguments | {"k_cache": Cache(arguments["k_cache"].data, scale=on_host)}))


def test_requests_may_share_pages(backend):
    case = gqa([64, 64], [1, 3], causal=True)
    case.but(page_table=case.arguments["page_table"][:1].expand(2, -1), kv_lens=ints([64, 40])).check(backend)


@pytest.mark.parametrize(
    ("options", "width", "dtype"),
    [
        ({}, 512, BF16),
        ({"width": 512, "cache": {"dtype": Format.FP8_V4}, "dtype": FP16}, 512, FP16),
        ({"width": 96, "value_width": 64, "rope": 32}, 64, BF16),
        ({"width": 96, "value_width": 64, "cache": {"rope": 32, "layout": Layout.NZ}}, 64, BF16),
        ({"int8_q": "head", "cache": {"dtype": INT8, "scale": "tensor"}}, 512, BF16),
        (
            {"int8_q": "head", "rope": 64, "cache": {"dtype": INT8, "scale": "tensor", "rope": 64}, "dtype": FP16},
            512,
            FP16,
        ),
    ],
)
def test_the_default_width_and_type_of_an_mla_result(options, width, dtype, best_backend):
    case = mla([20], **options)
    out = attnkit.mla_attention(**case.on(best_backend) | {"value_width": None})
    assert (out.shape, out.dtype) == ((1, 16, width), dtype)
    case.expected.check(out)


def test_parameters_under_no_grad(best_backend):
    case = gqa([70, 3], sinks=SINKS)
    arguments = converted(case.on(best_backend), lambda x: torch.nn.Parameter(x, x.is_floating_point()))
    with torch.no_grad():
        out = attnkit.paged_attention(**arguments)
    assert type(out) is torch.Tensor and not out.requires_grad
    case.expected.check(out)


@pytest.mark.parametrize(("dtype", "codes"), [(BF16, BF16), (BF16, FP8), (FP16, INT8), (FP32, FP32)])
def test_numpy_arrays_even_read_only(dtype, codes, best_backend):
    def read_only(tensor):
        array = to_numpy(tensor)
        array.flags.writeable = False
        return array

    needs_host_arrays(best_backend)
    case = gqa([70, 3], dtype=dtype, cache={"dtype": codes, "scale": "token" if codes.itemsize == 1 else None})
    arguments = converted(case.on(best_backend), read_only)
    out, lse = attnkit.paged_attention(**arguments, return_lse=True)
    assert isinstance(out, np.ndarray) and out.dtype == arguments["q"].dtype
    case.expected.check(out, lse)
    for name, array in {"out": out, "lse": lse}.items():
        array.flags.writeable = False
        with refused(name, "read-only"):
            attnkit.paged_attention(**arguments, **{name: array})


def test_negative_strides(backend):
    def backwards(tensor):
        return np.flip(np.flip(to_numpy(tensor)).copy())

    needs_host_arrays(backend)
    case = gqa([70, 3], [9, 2], causal=True, sinks=SINKS)
    out = backwards(poisoned((11, 6, 64), BF16))
    assert attnkit.paged_attention(**converted(case.on(backend), backwards), out=out) is out
    case.expected.check(out)


def test_any_array_that_speaks_dlpack(best_backend):
    class Foreign:
        def __init__(self, tensor):
            self.shape, self.dtype = tuple(tensor.shape), str(tensor.dtype).removeprefix("torch.")
            self.__dlpack__, self.__dlpack_device__ = tensor.__dlpack__, tensor.__dlpack_device__

    needs_host_arrays(best_backend)
    case = gqa([70, 3], dtype=FP16)
    case.expected.check(attnkit.paged_attention(**converted(case.on(best_backend), Foreign)))


def test_calls_from_several_threads_at_once(backend):
    case = CALLS["mla"].build()
    arguments, results = case.on(backend, threads=2), []
    threads = [threading.Thread(target=lambda: results.append(case.operator(**arguments))) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(results) == 4 and same_bits(results, [case.run(backend).out] * 4)


def test_python_runs_during_a_call():
    """This thread sees a half-written output, which it could not if the call held the interpreter's lock."""
    q, k = (to_numpy(randn(1, 4096, heads, 64)) for heads in (2, 1))
    out = np.full(q.shape, np.nan, np.float32)
    options = {"out": out, "context": attnkit.Context(threads=1)}
    call = threading.Thread(target=attnkit.attention, args=(q, k, k), kwargs=options)
    call.start()
    seen = set()
    while call.is_alive():
        # tolist() holds the lock, so a sample is not torn by a call that holds it too.
        seen.add(sum(x == x for x in out[0, ::256, 0, 0].tolist()))
    assert seen - {0, 16}


def test_attnkit_and_its_reference_work_without_torch():
    run_python("""
        import sys
        sys.modules["torch"] = None  # importing it now fails
        import numpy as np, attnkit, attnkit.reference
        x = np.random.default_rng(0).normal(size=(1, 9, 2, 16)).astype("bfloat16")
        out = attnkit.attention(x, x, x, causal=True)
        np.testing.assert_allclose(out.astype(float), attnkit.reference.attention(x, x, x, causal=True), atol=0.02)
    """)


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory from /proc")
def test_a_32768_token_prefill_needs_under_64_mib():
    growth = run_python("""
        import re, numpy as np, attnkit
        def kib(field):
            return int(re.search(field + r":\\s*(\\d+)", open("/proc/self/status").read())[1])
        q, k, out = (np.full((1, 32768, 1, 16), 0.5, "bfloat16") for _ in range(3))
        before = kib("VmRSS")
        attnkit.attention(q, k, k, causal=True, out=out, context=attnkit.Context(threads=2))
        print(kib("VmHWM") - before)
    """)
    assert int(growth) < 64 << 10


def test_the_workspace_of_a_32768_token_prefill_at_a_real_shape(backend):
    q, k = (randn(1, 1, heads, 128).to(backend.device).expand(1, 32768, -1, -1) for heads in (32, 8))
    info = attnkit.describe(attnkit.attention, q, k, k, causal=True, out=q, context=backend.context(threads=2))
    assert info.workspace_bytes < 64 << 20

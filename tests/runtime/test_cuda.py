"""What every operator promises on CUDA: streams, graphs, one device, and safety from bad values in device memory."""

import contextlib
import dataclasses
import os

import pytest
import torch
from cuda_calls import CALLS, PLANNED, tensors_in
from helpers import bits, refused, to_device

import attnkit
from attnkit import _native

pytestmark = pytest.mark.emulated
every_call = pytest.mark.parametrize("name", CALLS)

# Under AddressSanitizer a tensor must end where its allocation does, so that a read past it is seen too.
GUARD = 0 if "asan" in os.environ.get("LD_PRELOAD", "") else 4096


@pytest.fixture(autouse=True)
def cuda_only(request):
    if request.config.getoption("--device") == "cpu":
        pytest.skip("needs --device cuda or emulator")


def needs_a_real_gpu(backend):
    if backend.kind != "cuda":
        pytest.skip("the emulator has one memory and no streams")


def build(name, step, backend):
    torch.manual_seed(step)
    operator, arguments = CALLS[name](step)
    return operator, to_device(arguments, backend.device)


def snapshot(arguments):
    return {path: bits(tensor) for path, tensor in tensors_in(arguments).items()}


def after_a_plain_call(name, step, backend):
    operator, arguments = build(name, step, backend)
    before = snapshot(arguments)
    operator(**arguments, context=backend.context(check_values=True))
    after = snapshot(arguments)
    assert differing(before, after), "the call wrote nothing"
    return after


def differing(first, second):
    return [path for path in first if not torch.equal(first[path], second[path])]


def overwrite(arguments, source):
    for old, new in zip(tensors_in(arguments).values(), tensors_in(source).values(), strict=True):
        old.copy_(new)


def capture(backend, work):
    """Records `work` without doing it, and returns the function that replays it."""
    if backend.kind == "cuda":
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            work()
        return graph.replay
    _native.emulator_begin_capture()
    try:
        work()
    finally:
        _native.emulator_end_capture()
    return _native.emulator_replay


def check_replays(name, backend, arguments, work):
    expected = [after_a_plain_call(name, step, backend) for step in range(3)]
    before = snapshot(arguments)
    replay = capture(backend, work)
    assert not differing(before, snapshot(arguments))
    for step in (1, 2, 0):
        overwrite(arguments, build(name, step, backend)[1])
        replay()
        assert not differing(expected[step], snapshot(arguments)), f"step {step}"


@every_call
def test_a_graph_follows_lengths_tables_and_indices(name, backend):
    operator, arguments = build(name, 0, backend)
    check_replays(name, backend, arguments, lambda: operator(**arguments, context=backend.context()))


@pytest.mark.parametrize("name", PLANNED)
def test_a_graph_refills_its_plan(name, backend):
    operator, arguments = build(name, 0, backend)
    size = attnkit.describe(operator, **arguments, context=backend.context()).workspace_bytes
    context = backend.context(workspace=torch.empty(size, dtype=torch.uint8, device=backend.device))
    plan = attnkit.make_plan(operator, **arguments, context=context)

    def step():
        attnkit.make_plan(operator, **arguments, plan=plan, context=context)
        operator(**arguments, plan=plan, context=context)

    check_replays(name, backend, arguments, step)


@every_call
@pytest.mark.parametrize("chosen_by", ["torch", "context"])
def test_work_goes_to_the_callers_stream(name, chosen_by, best_backend):
    """The inputs reach that stream late, so work on any other stream would see the old ones."""
    needs_a_real_gpu(best_backend)
    expected = after_a_plain_call(name, 1, best_backend)
    (operator, arguments), (_, late) = build(name, 0, best_backend), build(name, 1, best_backend)
    stream = torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(50_000_000)
        overwrite(arguments, late)
    with torch.cuda.stream(stream) if chosen_by == "torch" else contextlib.nullcontext():
        context = best_backend.context(stream=None if chosen_by == "torch" else stream.cuda_stream)
        operator(**arguments, context=context)
    stream.synchronize()
    assert not differing(expected, snapshot(arguments))


def replaced(value, change):
    """`value`, with change(tensor) in place of each tensor."""
    if isinstance(value, torch.Tensor):
        return change(value)
    if isinstance(value, dict):
        return {key: replaced(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [replaced(item, change) for item in value]
    return dataclasses.replace(value, **replaced(vars(value), change)) if dataclasses.is_dataclass(value) else value


@every_call
def test_each_tensor_that_is_on_the_host_is_refused(name, best_backend):
    needs_a_real_gpu(best_backend)
    operator, arguments = build(name, 0, best_backend)
    before = snapshot(arguments)
    for path, stray in tensors_in(arguments).items():
        if (path.startswith("weights.") and name != "mla_preprocess") or path == "weights.v_up":
            continue  # each operator looks at only some of a layer's weights
        with pytest.raises(attnkit.ArgumentError, match="is on cpu"):
            operator(**replaced(arguments, lambda tensor, stray=stray: tensor.cpu() if tensor is stray else tensor))
    assert not differing(before, snapshot(arguments))


@every_call
def test_a_second_gpu_is_used_and_the_current_one_is_kept(name, best_backend):
    if best_backend.kind != "cuda" or torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    operator, arguments = build(name, 0, best_backend)
    arguments = to_device(arguments, torch.device("cuda:1"))
    operator(**arguments)
    assert torch.cuda.current_device() == 0
    assert not differing(after_a_plain_call(name, 0, best_backend), snapshot(arguments))


class Guards:
    """Gives each tensor an allocation of its own, between bytes that nothing may change."""

    def __init__(self):
        self.buffers = []

    def around(self, tensor):
        self.buffers.append(torch.full((tensor.nbytes + 2 * GUARD,), 0xA5, dtype=torch.uint8, device=tensor.device))
        return self.buffers[-1][GUARD : GUARD + tensor.nbytes].view(tensor.dtype).view(tensor.shape).copy_(tensor)

    def intact(self):
        edges = [edge for buffer in self.buffers for edge in (buffer[:GUARD], buffer[len(buffer) - GUARD :])]
        return bool((torch.cat(edges) == 0xA5).all())


def hostile_values(good):
    """Extremes, values just out of range, and small ones in no order."""
    limits, top = torch.iinfo(good.dtype), int(good.max())
    choices = torch.tensor([limits.min, -7, -1, 0, top + 1, top + 9, 2**30, limits.max], device=good.device)
    yield torch.full_like(good, limits.max)
    yield torch.full_like(good, limits.min)
    yield torch.where(torch.rand(good.shape).to(good.device) < 0.5, choices[torch.randint(8, good.shape)], good)
    yield torch.randint_like(good, -2, 2 * top + 3)


def is_steering(path, tensor):
    """Whether it is an input that decides which memory a kernel touches."""
    return tensor.dtype in (torch.int32, torch.int64) and path not in ("out", "cu_seqlens", "padding_offsets")


@every_call
def test_bad_values_never_reach_outside_their_tensors(name, backend):
    operator, arguments = build(name, 0, backend)
    written = differing(snapshot(arguments), after_a_plain_call(name, 0, backend))
    info = attnkit.describe(operator, **arguments, context=backend.context())
    if info.plan_size:
        arguments["plan"] = attnkit.make_plan(operator, **arguments, context=backend.context())
    guards = Guards()
    arguments = replaced(arguments, guards.around)
    workspace = guards.around(torch.zeros(max(info.workspace_bytes, 1), dtype=torch.uint8, device=backend.device))
    context = backend.context(workspace=workspace)
    before = snapshot(arguments)
    for path, tensor in tensors_in(arguments).items():
        if not is_steering(path, tensor):
            continue
        good = tensor.clone()
        for index, values in enumerate(hostile_values(good)):
            tensor.copy_(values)
            # The plan is then stale, or absent, or made from the bad values.
            operator(**arguments | ({"plan": None} if info.plan_size and index == 2 else {}), context=context)
            if info.plan_size and index == 3 and path != "plan":
                fresh = attnkit.make_plan(operator, **arguments | {"plan": None}, context=context)
                operator(**arguments | {"plan": fresh}, context=context)
            assert guards.intact(), f"{path} = {values}"
        tensor.copy_(good)
    assert set(differing(before, snapshot(arguments))) <= set(written)


@every_call
def test_check_values_names_the_tensor_that_holds_a_bad_value(name, best_backend):
    operator, arguments = build(name, 0, best_backend)
    tensors = tensors_in(arguments)
    for path, tensor in tensors.items():
        # By contract an index that names no row is skipped, and a list's length is clamped.
        if not is_steering(path, tensor) or path.endswith(("indices", "index_lens")):
            continue
        good = tensor.clone()
        tensor.fill_(2**31 - 1)
        with refused(path, untouched=tensors.values()):
            operator(**arguments, context=best_backend.context(check_values=True))
        tensor.copy_(good)


def test_check_values_cannot_be_captured(best_backend):
    if best_backend.kind != "emulator":
        pytest.skip("a broken capture would spoil the GPU for later tests")
    operator, arguments = build("write_kv", 0, best_backend)
    with pytest.raises(attnkit.DeviceError, match="capturing"):
        capture(best_backend, lambda: operator(**arguments, context=best_backend.context(check_values=True)))


def test_too_many_rows_for_one_kv_head(backend):
    q = torch.zeros(1, dtype=torch.bfloat16, device=backend.device).expand(1, 1 << 20, 1024, 1)
    k = q[:, :1, :1]
    with refused("q", "rows for one KV head"):
        attnkit.describe(attnkit.attention, q, k, k, context=backend.context())

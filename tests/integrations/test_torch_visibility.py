"""torch sees an eager call as it sees one of its own operators, or the call is refused with the cause."""

import copy

import numpy as np
import pytest
import torch
from cuda_calls import CALLS, PLANNED, tensors_in
from helpers import bits, randn, refused, to_device
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import attnkit
from attnkit import Cache, Context


def attend(q, k, v):
    return attnkit.attention(q, k, v, causal=True)


@pytest.fixture
def qkv(best_backend):
    return to_device([randn(2, 5, 2, 16) for _ in "qkv"], best_backend.device)


@pytest.mark.parametrize(
    "options", [{}, {"pre_dispatch": True}, {"tracing_mode": "fake"}, {"tracing_mode": "symbolic"}]
)
def test_make_fx_records_the_call(options, qkv):
    graph = make_fx(attend, **options)(*qkv)
    assert torch.ops.attnkit.attention.default in [node.target for node in graph.graph.nodes]
    assert torch.equal(graph(*reversed(qkv)), attend(*reversed(qkv)))


def test_make_fx_records_a_plan(best_backend):
    def planned(kv_lens):
        call = arguments | {"kv_lens": kv_lens, "out": None, "lse": None}
        return operator(**call, plan=attnkit.make_plan(operator, **call))

    operator, arguments = to_device(CALLS["paged_attention"](0), best_backend.device)
    shorter = arguments["kv_lens"] - 2
    assert torch.equal(make_fx(planned)(arguments["kv_lens"])(shorter), planned(shorter))


def test_a_function_mode_sees_the_call_and_a_default_device_changes_nothing(qkv):
    seen = []

    class Listener(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            seen.append(function)
            return function(*args, **(kwargs or {}))

    expected = attend(*qkv)
    with Listener():
        assert torch.equal(attend(*qkv), expected)
    assert torch.ops.attnkit.attention.default in seen
    with torch.device("cpu"):
        assert attnkit.hadamard(np.ones((1, 4), np.float32), out=torch.zeros(1, 4)).tolist() == [[2, 0, 0, 0]]


def test_under_a_mode_other_arrays_run_alone_but_not_beside_tensors():
    x, out = np.ones((1, 4), np.float32), torch.zeros(1, 4)
    with FlopCounterMode(display=False):
        assert attnkit.hadamard(x).tolist() == [[2, 0, 0, 0]]
        with refused("x", "no torch tensor", untouched=[out]):
            attnkit.hadamard(x, out=out)


def test_a_subclass_is_dispatched_on_wherever_it_stands(qkv):
    q, k, v = qkv
    out = TwoTensor(torch.empty_like(q), torch.empty_like(q))
    attnkit.attention(q, k, TwoTensor(v, -v), causal=True, out=out)
    assert torch.equal(out.a, attend(q, k, v)) and torch.equal(out.b, -out.a)
    assert out._version > 0


def test_transforms_are_refused_by_name(qkv):
    q, k, v = qkv
    with pytest.raises(RuntimeError, match="attnkit::attention"):
        torch.func.vmap(attend)(q[None], k[None], v[None])
    with pytest.raises(RuntimeError, match="attnkit::attention"):
        torch.func.functionalize(attend)(q, k, v)
    with refused("k", "requires grad"):
        torch.func.grad(lambda k: attend(q, k, v).float().sum())(k)
    with refused("v", "has a tangent"):
        torch.func.jvp(lambda v: attend(q, k, v), (v,), (v,))
    with refused("x", "requires grad"):
        torch.func.grad(lambda x: (torch.ops.attnkit.hadamard(x, out := torch.empty_like(x)), out.sum())[1])(q)


def test_a_transform_takes_a_call_that_it_does_not_differentiate(qkv):
    expected = attend(*qkv)
    assert torch.equal(torch.func.grad(lambda w: (w * attend(*qkv)).sum())(expected), expected)


@pytest.mark.parametrize("name", CALLS)
def test_a_tangent_is_refused_on_every_input(name, best_backend):
    operator, arguments = to_device(CALLS[name](0), best_backend.device)
    for argument, tensor in arguments.items():
        if isinstance(tensor, torch.Tensor) and tensor.is_floating_point():
            with forward_ad.dual_level(), torch.no_grad(), refused(argument, "has a tangent", untouched=[tensor]):
                operator(**arguments | {argument: forward_ad.make_dual(tensor, torch.ones_like(tensor))})


@pytest.mark.filterwarnings("ignore:Converting a tensor")
def test_a_number_that_is_a_tensor_keeps_no_derivative_either(qkv):
    scale = torch.tensor(0.5)
    assert torch.equal(attnkit.attention(*qkv, scale=scale), attnkit.attention(*qkv, scale=0.5))
    with forward_ad.dual_level(), refused("scale", "has a tangent"):
        attnkit.attention(*qkv, scale=forward_ad.make_dual(scale, scale))
    with refused("scale", "requires grad"):
        attnkit.attention(*qkv, scale=scale.requires_grad_())


def test_a_negation_that_is_still_due_is_refused():
    x, out = torch.randn(3, 4, dtype=torch.complex64).conj().imag, torch.zeros(3, 4)
    for call in (lambda: attnkit.hadamard(x, out=out), lambda: torch.ops.attnkit.hadamard(x, out)):
        with refused("x", "resolve_neg", untouched=[out]):
            call()
    with refused("out", "resolve_neg"):
        attnkit.hadamard(out, out=x)


def through_a_mode(operator):
    def call(**arguments):
        with FlopCounterMode(display=False):
            operator(**arguments)

    return call


def in_inference_mode(operator):
    return torch.inference_mode()(operator)


@pytest.mark.parametrize("route", [lambda operator: operator, through_a_mode, in_inference_mode])
@pytest.mark.parametrize("name", CALLS)
def test_exactly_the_written_tensors_get_a_new_version(name, route, best_backend):
    operator, arguments = to_device(CALLS[name](0), best_backend.device)
    tensors = tensors_in(arguments)
    before = {path: (bits(tensor), tensor._version) for path, tensor in tensors.items()}
    route(operator)(**arguments)
    changed = {path for path, tensor in tensors.items() if not torch.equal(bits(tensor), before[path][0])}
    assert {path for path, tensor in tensors.items() if tensor._version != before[path][1]} == changed


@pytest.mark.parametrize("name", PLANNED)
def test_so_do_a_refilled_plan_and_a_workspace_but_not_what_a_refusal_left(name, best_backend):
    operator, arguments = to_device(CALLS[name](0), best_backend.device)
    plan = attnkit.make_plan(operator, **arguments)
    workspace = plan.new_empty(1 << 22)
    versions = lambda: [each._version for each in (plan, workspace, arguments["out"])]  # noqa: E731
    start = versions()
    attnkit.describe(operator, **arguments, plan=plan, context=Context(workspace=workspace))
    with refused("scale"):
        operator(**arguments | {"scale": torch.inf}, plan=plan, context=Context(workspace=workspace))
    assert versions() == start
    attnkit.make_plan(operator, **arguments, plan=plan)
    operator(**arguments, plan=plan, context=Context(workspace=workspace, threads=1))
    assert versions() == [version + 1 for version in start]


@pytest.mark.parametrize(
    "write",
    [
        attnkit.write_kv,
        torch.ops.attnkit.write_kv,
        torch.compile(attnkit.write_kv, backend="aot_eager", fullgraph=True),
    ],
)
def test_autograd_notices_a_write_to_what_it_saved(write):
    weight, cache = torch.ones(2, 4, 1, 8, requires_grad=True), torch.zeros(2, 4, 1, 8)
    loss = (weight * cache).sum()
    write(torch.ones(1, 1, 8), None, cache, None, torch.tensor([3]))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_fixed_scale_is_not_written():
    scale = torch.ones(1)
    cache = Cache(torch.zeros(2, 4, 1, 8, dtype=torch.int8), scale=scale)
    attnkit.write_kv(torch.ones(1, 1, 8), None, cache, None, torch.tensor([3]))
    assert scale._version == 0 < cache.data._version


def test_a_checkpointed_block_that_holds_a_call_recomputes_it(qkv):
    weight = copy.deepcopy(qkv[0]).requires_grad_()
    checkpoint(lambda w: (w * attend(*qkv)).sum(), weight, use_reentrant=False).backward()
    assert torch.equal(weight.grad, attend(*qkv))

"""torch.ops.attnkit: schemas, fakes, declared mutation, and gradients."""

import dataclasses
import enum
import inspect
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from cuda_calls import CALLS, PLANNED, tensors_in
from helpers import INT8, bits, randn, refused, to_device
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

import attnkit
import attnkit.integrations.torch
from attnkit import AttentionOptions, Cache, Projection, SparseMlaOptions, _native, _torch_schemas


def pack_projection(step):
    out = Projection(torch.zeros(32, 64, dtype=INT8), scale=torch.zeros(32))
    return attnkit.pack_projection, {"source": randn(32, 64), "out": out}


EVERY_CALL = CALLS | {"pack_projection": pack_projection}


def build(name, backend):
    """With no NaN in its outputs, since opcheck takes a NaN for a difference."""
    torch.manual_seed(0)
    operator, arguments = EVERY_CALL[name](0)
    for tensor in tensors_in(arguments).values():
        if tensor.dtype.is_floating_point and tensor.itemsize > 1:
            tensor.nan_to_num_()
    return operator, to_device(arguments, backend.device)


def snapshot(arguments):
    return {path: bits(tensor) for path, tensor in tensors_in(arguments).items()}


@pytest.fixture
def through_torch():
    """Sends eager calls through torch's dispatcher, and lists what arrives there."""
    calls = []

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op.namespace == "attnkit":
                calls.append((op, args, kwargs))
            return op(*args, **(kwargs or {}))

    def run(function, *args, **kwargs):
        with Recorder():
            function(*args, **kwargs)
        return calls.pop()

    return run


def test_every_operator_and_option_is_registered():
    assert set(_torch_schemas.SIGNATURES) == set(EVERY_CALL)
    assert set(EVERY_CALL) == {name for name in attnkit.__all__ if hasattr(_native.operators, name)}


def spelt(default):
    return default.value if isinstance(default, enum.Enum) else default


@pytest.mark.parametrize("name", EVERY_CALL)
def test_a_python_signature_follows_the_table(name):
    parameters = dict(inspect.signature(getattr(attnkit, name)).parameters)
    options = SparseMlaOptions if name == "sparse_mla_attention" else AttentionOptions
    keywords = set(options.__annotations__) if parameters.pop("options", None) else set()
    sizes_results = {"return_lse", "return_scores", "value_width", "top_k", "top_rows", "max_len", "align"}
    assert (set(parameters) | keywords) - sizes_results == {field[0] for field in _native.tables[name]}

    def check(table, defaults):
        for field, kind, _, detail in table:
            if isinstance(detail, list):
                fields = dataclasses.fields(getattr(attnkit, kind))
                assert [each.name for each in fields] == [each[0] for each in detail]
                check(detail, {each.name: each.default for each in fields})
            elif defaults.get(field) not in (None, inspect.Parameter.empty, dataclasses.MISSING):
                assert spelt(defaults[field]) == pytest.approx(detail), field

    check(_native.tables[name], {field: parameter.default for field, parameter in parameters.items()})


def test_the_schemas_are_those_that_exported_programs_rely_on():
    names = [*EVERY_CALL, *(f"plan_{name}" for name in PLANNED)]
    schemas = [str(getattr(torch.ops.attnkit, name).default._schema) for name in sorted(names)]
    assert schemas == (Path(__file__).parents[1] / "torch_schemas.txt").read_text().splitlines()


@pytest.mark.parametrize("name", EVERY_CALL)
def test_an_op_writes_what_the_eager_call_does_and_passes_opcheck(name, best_backend, through_torch):
    operator, eager = build(name, best_backend)
    before = snapshot(eager)
    operator(**eager)
    _, arguments = build(name, best_backend)
    op, args, kwargs = through_torch(operator, **arguments)
    assert op is getattr(torch.ops.attnkit, name).default
    torch.testing.assert_close(snapshot(arguments), snapshot(eager), rtol=0, atol=0)

    declared = {a.name for a in op._schema.arguments if a.alias_info and a.alias_info.is_write}
    changed = {path for path, old in before.items() if not torch.equal(old, snapshot(eager)[path])}
    assert (
        changed
        and {path.removesuffix(".weight").replace("stream.cache", "stream").replace(".", "_") for path in changed}
        <= declared
    )

    if name != "read_cache":  # opcheck cannot compare its float8 cache; the other calls' caches are bytes
        torch.library.opcheck(op, args, kwargs)


def test_opcheck_of_read_cache_with_a_number_for_a_scale(best_backend, through_torch):
    cache = Cache((9 * randn(3, 4, 2, 16)).to(best_backend.device, INT8), scale=0.37)
    torch.library.opcheck(*through_torch(attnkit.read_cache, cache, torch.tensor([5, -1], device=best_backend.device)))


@pytest.mark.parametrize("name", PLANNED)
def test_opcheck_of_planning(name, best_backend, through_torch):
    operator, arguments = build(name, best_backend)
    torch.library.opcheck(*through_torch(attnkit.make_plan, operator, **arguments))


def test_an_op_can_be_called_by_hand(best_backend):
    _, arguments = build("paged_attention", best_backend)
    operands = [arguments[name] for name in ("q", "k_cache", "v_cache", "page_table", "kv_lens")]
    options = {"cu_seqlens_q": arguments["cu_seqlens_q"], "window": (5, 0)}
    expected, out = attnkit.paged_attention(*operands, **options), arguments["out"]
    operands[1] = operands[1].transpose(1, 2)
    torch.ops.attnkit.paged_attention(*operands, out, k_cache_layout="BNSD", **options)
    assert torch.equal(out, expected)
    with refused("k_cache_layout", "expected one of", untouched=[out]):
        torch.ops.attnkit.paged_attention(*operands, out, k_cache_layout="HND", **options)


def test_fake_tensors_get_fake_results(best_backend):
    operator, arguments = build("mla_attention", best_backend)
    with FakeTensorMode() as mode:
        fakes = {name: mode.from_tensor(arguments[name]) for name in ("q", "cache", "page_table", "kv_lens")}
        out, lse = operator(**fakes, scale=1.0, return_lse=True)
    assert (out.shape, lse.shape, lse.dtype) == ((6, 4, 512), (6, 4), torch.float32)


@pytest.mark.parametrize("name", CALLS)
def test_a_gradient_is_refused_for_every_input(name, best_backend):
    operator, arguments = build(name, best_backend)
    tensors = tensors_in(arguments)
    for path, tensor in tensors.items():
        if tensor.dtype.is_floating_point:
            tensor.requires_grad_()
            argument = path.removesuffix(".weight")
            with refused(argument, "requires grad.*no_grad", untouched=list(tensors.values())):
                operator(**arguments)
            with torch.no_grad():
                attnkit.describe(operator, **arguments)
            tensor.requires_grad_(False)


def test_a_gradient_is_refused_by_an_op_and_by_a_compiled_call(best_backend):
    x = torch.randn(2, 8, device=best_backend.device).bfloat16().requires_grad_()
    with refused("x", "requires grad"):
        torch.ops.attnkit.hadamard(x, torch.empty_like(x))
    with pytest.raises(Exception, match="requires grad, but attnkit has no backward pass"):
        torch.compile(lambda x: attnkit.hadamard(2 * x), backend="aot_eager", fullgraph=True)(x)


def test_weights_are_packed_from_parameters(best_backend):
    source = torch.nn.Parameter(randn(16, 8).to(best_backend.device))
    out = torch.zeros(16, 8, device=best_backend.device)
    attnkit.pack_projection(source, out)
    assert torch.equal(out, source.float())


def test_torch_is_not_imported_and_need_not_be_there():
    program = """
import sys
import attnkit, attnkit.compat.ascend, attnkit.compat.flash_attn, attnkit.compat.flash_mla, numpy
assert attnkit.hadamard(numpy.ones((1, 4), "float32")).tolist() == [[2, 0, 0, 0]]
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True)

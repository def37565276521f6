"""ONNX Runtime's com.microsoft GroupQueryAttention on the CPU, as a model of one node."""

import functools
import math
import os
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from .attention_peers import Contiguous
from .case import Peer
from .device import Device
from .machine import Run

_Arrays: TypeAlias = dict[str, NDArray[Any]]

_DTYPES = ("float32", "float16")  # it has no CPU kernel for bfloat16


def _runtime() -> Any:
    """Its builds report to Microsoft from the moment they load, unless this variable is 1. Nothing else imports it."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    return onnxruntime


def _model(inputs: _Arrays, outputs: _Arrays, causal: bool) -> bytes:
    from onnx import helper

    def declare(arrays: _Arrays) -> list[Any]:
        return [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
            for name, array in arrays.items()
        ]

    _, kv_heads, _, width = inputs["past_key"].shape
    attributes: dict[str, Any] = {"num_heads": inputs["query"].shape[-1] // width, "kv_num_heads": kv_heads}
    if not causal:  # older versions lack this attribute, and still run the causal form
        attributes["causal"] = 0
    node = helper.make_node("GroupQueryAttention", list(inputs), list(outputs), domain="com.microsoft", **attributes)
    graph = helper.make_graph([node], "attention", declare(inputs), declare(outputs))
    # Fixed versions, because onnx's newest are often newer than the runtime reads.
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    return bytes(helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString())


def _other_threads_cpus() -> set[int]:
    """Where this process may run and the calling thread may not, as under OMP_PROC_BIND."""
    cpus: set[int] = set()
    for task in Path("/proc/self/task").glob("*"):
        with suppress(ProcessLookupError):  # the thread has ended
            cpus |= os.sched_getaffinity(int(task.name)) - os.sched_getaffinity(0)
    return cpus


def _options(threads: int) -> Any:
    options = _runtime().SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 4  # its errors are exceptions too
    options.add_session_config_entry("session.force_spinning_stop", "1")  # its threads spin only within a call
    if threads > 1 and (cpus := _other_threads_cpus()):  # its workers would inherit the caller's one CPU
        allowed = ",".join(str(cpu + 1) for cpu in sorted(cpus))
        options.add_session_config_entry("session.intra_op_thread_affinities", ";".join([allowed] * (threads - 1)))
    return options


def _bind(inputs: _Arrays, out: NDArray[Any], threads: int, causal: bool) -> Run:
    # With the present cache in the past one's memory, it copies neither.
    outputs = {"output": out, "present_key": inputs["past_key"], "present_value": inputs["past_value"]}
    session = _runtime().InferenceSession(_model(inputs, outputs, causal), _options(threads), ["CPUExecutionProvider"])
    binding = session.io_binding()
    for bind, arrays in ((binding.bind_input, inputs), (binding.bind_output, outputs)):
        for name, array in arrays.items():
            bind(name, "cpu", 0, array.dtype, array.shape, array.ctypes.data)

    def run(_owners: object = (inputs, out)) -> None:  # the binding holds only addresses
        session.run_with_iobinding(binding)

    return run


def _attention(device: Device, contiguous: Contiguous, dtype: str, fold: bool) -> Run:
    """The requests become heads of one, since it takes several queries after a cache only without a batch."""
    _runtime()  # if it is absent, before the caches are copied
    q, k, v = (tensor.float().numpy() for tensor in contiguous())
    (requests, tokens, heads, width), (_, kv_heads, keys, _) = q.shape, k.shape
    if fold:  # the heads of a group become queries, so that they share each key
        q = q.reshape(requests, kv_heads, -1, width).swapaxes(1, 2)
    k, v = (device.put(cache.reshape(1, -1, keys, width), dtype) for cache in (k, v))

    def by_token(array: NDArray[Any]) -> Any:
        count, channels = array.shape[1], len(array) * math.prod(array.shape[2:])
        return device.put(array.swapaxes(0, 1), dtype).reshape(1, count, channels)

    # It writes the queries' own rows to the end of the cache, which leaves that as it was. Folded queries have none.
    first_new = keys if fold else keys - tokens
    inputs = {
        "query": by_token(q),
        "key": by_token(k[0, :, first_new:]),
        "value": by_token(v[0, :, first_new:]),
        "past_key": k,
        "past_value": v,
        "seqlens_k": np.array([keys - 1], np.int32),
        "total_sequence_length": np.array([keys], np.int32),
    }
    out = device.empty(inputs["query"].shape, dtype)
    attend = _bind(inputs, out, device.threads, causal=not fold)
    by_request = out.reshape(q.shape[1], requests, -1, width).swapaxes(0, 1)

    def run() -> Any:
        attend()
        return by_request.swapaxes(1, 2).reshape(requests, 1, heads, width) if fold else by_request

    return run


def dense(device: Device, contiguous: Contiguous, tokens: int) -> dict[str, Peer]:
    """For keys and values of one width, and requests of one length."""
    forms = {"": False, "-folded": True} if tokens == 1 else {"": False}
    return {
        f"onnxruntime/{dtype}{suffix}": functools.partial(_attention, device, contiguous, dtype, fold)
        for dtype in _DTYPES
        for suffix, fold in forms.items()
    }

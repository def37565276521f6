"""Memory caps and forks. Each scenario runs in a process of its own, which this file starts without torch."""

import contextlib
import os
import resource
import signal
import subprocess
import sys
import threading

import numpy as np
import pytest

import attnkit
from attnkit import ArgumentError, Compressor, Context, KeyStream, MlaWeights

TWO_THREADS = Context(threads=2)

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc, and forks")


def run_python(*arguments):
    process = subprocess.Popen([sys.executable, *arguments], stderr=subprocess.PIPE, text=True, start_new_session=True)
    try:
        errors = process.communicate(timeout=300)[1]
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGKILL)  # a forked child may be the one that hangs
        raise
    assert process.returncode == 0, errors


@pytest.mark.parametrize("scenario", ["bad_calls_under_a_cap", "out_of_memory", "vast_results", "forks"])
def test_in_a_new_process(scenario):
    run_python(__file__, scenario)


def test_a_fork_between_torchs_threads_and_the_import():
    run_python("-c", FORK_BEFORE_THE_IMPORT)


def test_torchs_thread_limit_holds_on_a_new_thread():
    run_python("-c", LIMIT_ON_A_NEW_THREAD)


@contextlib.contextmanager
def memory_cap(spare_bytes):
    with open("/proc/self/statm") as sizes:
        mapped = int(sizes.read().split()[0]) * resource.getpagesize()
    before = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (mapped + spare_bytes, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)


def floats(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def vast(*shape, dtype=np.float32):
    return np.broadcast_to(np.zeros((), dtype), shape)


def decode_call():
    """Large enough for two threads."""
    caches = {"k_cache": floats(128, 16, 2, 64), "v_cache": floats(128, 16, 2, 64)}
    lengths = {"page_table": np.arange(128).reshape(2, 64), "kv_lens": np.array([1000, 900])}
    return {"q": floats(2, 8, 64), **caches, **lengths, "context": TWO_THREADS}


def bad_calls_under_a_cap():
    pool = np.zeros((3, 8, 100), np.float32)
    call = decode_call() | {"out": pool[:2, :, :64], "context": Context(threads=1)}

    def plan(**changes):
        return attnkit.make_plan(attnkit.paged_attention, **call | changes)

    short = np.empty(attnkit.describe(attnkit.paged_attention, **call).workspace_bytes - 1, np.uint8)
    mistakes = [
        ("plan", "stale", {"plan": plan(kv_lens=np.array([1000, 899]))}),
        ("plan", "another", {"plan": plan(window=(7, 0))}),
        ("plan", "another", {"plan": plan(q=floats(2, 4, 64), out=None)}),
        ("plan", "no plan", {"plan": np.ones_like(plan())}),
        ("plan", "needs", {"plan": plan()[:-1]}),
        ("workspace", "needs", {"context": Context(threads=1, workspace=short)}),
        ("out", "overlaps q", {"q": pool[1:, :, 30:94]}),
        ("lse", "overlaps out", {"lse": pool[1:, :, 63]}),
        ("out", "elements overlap", {"out": np.lib.stride_tricks.as_strided(pool, (2, 8, 64), (4, 4, 4))}),
        ("q", "no memory", {"q": vast(2**30, 2**20, 2**9)}),
        ("q", "limit", {"q": vast(2**16, 2**16, 8, 64)}),
        ("k_cache", "no memory", {"k_cache": vast(2**31 - 1, 2**20, 2, 64)}),
        ("k_cache", "pages", {"k_cache": vast(2**32 + 128, 16, 2, 64)}),
        ("page_table", "columns", {"page_table": vast(2, 2**32 + 64, dtype=np.int32)}),
        ("kv_lens", "at most", {"kv_lens": np.array([2**32 + 1000, 900])}),
    ]
    with memory_cap(16 << 20):
        for argument, words, changes in mistakes:
            with pytest.raises(ArgumentError, match=words) as caught:
                attnkit.paged_attention(**call | changes)
            assert caught.value.argument == argument, caught.value
            assert not pool.any(), caught.value
        attnkit.paged_attention(**call)
    assert pool.any()


def vast_results():
    keys = floats(1, 4, 1, 64)
    long = (vast(1, 2**17, 64, 64), keys, keys)
    with memory_cap(16 << 20):
        with pytest.raises(ArgumentError, match=r"q has .* tokens, but the limit"):
            attnkit.attention(vast(1, 2**30, 1, 64), keys, keys)
        with pytest.raises(ArgumentError, match="x has 48 channels"):
            attnkit.hadamard(vast(2**24, 48))
        with pytest.raises(ArgumentError, match=r"keys.cache has 64 channels"):
            attnkit.index_topk(vast(1, 1, 1, 8), vast(1, 1, 1), KeyStream(keys), 2**29)
        assert attnkit.describe(attnkit.attention, *long, return_lse=True).plan_size > 0
        assert attnkit.make_plan(attnkit.attention, *long, return_lse=True).any()


def out_of_memory():
    # Scratch memory grows with the threads, so these small calls need more than the cap leaves.
    many = Context(threads=1024)
    cache, state = np.zeros((1, 4, 1, 1024), np.float32), np.zeros((1, 4, 2048), np.float32)
    tokens, matrix = floats(4, 1024), floats(1024, 1024)
    weights = MlaWeights(kv_down=matrix, q_up=matrix[:16], k_up=matrix[None, :16], kv_norm=matrix[0])
    stream = KeyStream(cache, kv_lens=np.array([1]), ratio=4)
    compress = (tokens[None], tokens[None], Compressor(tokens, tokens[0]), state, stream)
    decode = decode_call()
    calls = [
        lambda context: attnkit.compress_kv(*compress, context=context),
        lambda context: attnkit.mla_preprocess(tokens, weights, None, None, cache, np.arange(4), context=context),
        lambda context: attnkit.paged_attention(**decode | {"context": context}),
    ]
    with memory_cap(4 << 20):
        for call in calls:
            with pytest.raises(MemoryError):
                call(many)
        with pytest.raises(MemoryError):
            attnkit.read_cache(cache, vast(2**20, dtype=np.int32))
        assert not cache.any() and not state.any()
    for call in calls:
        call(TWO_THREADS)
    assert cache.any() and state.any()


def in_a_forked_child(work):
    if (child := os.fork()) == 0:
        code = 1
        try:
            code = 0 if work() else 1
        finally:
            os._exit(code)
    return os.waitpid(child, 0)[1] == 0


def forks():
    call = decode_call()
    expected = attnkit.paged_attention(**call)

    def repeats():
        return np.array_equal(attnkit.paged_attention(**call), expected)

    assert len(os.listdir("/proc/self/task")) > 1
    assert in_a_forked_child(repeats)
    assert in_a_forked_child(lambda: repeats() and in_a_forked_child(repeats))

    # The fork may also come while another thread is inside a call.
    done = threading.Event()

    def keep_calling():
        while not done.is_set():
            repeats()

    busy = threading.Thread(target=keep_calling)
    busy.start()
    results = [in_a_forked_child(repeats) for _ in range(5)]
    done.set()
    busy.join()
    assert all(results) and repeats()


# torch starts the OpenMP pool that attnkit would share.
FORK_BEFORE_THE_IMPORT = """
import os, torch
torch.set_num_threads(2)
torch.ones(1 << 22).sum()
if os.fork() == 0:
    import attnkit, numpy as np
    rows = np.ones((1, 512, 4, 64), np.float32)
    os._exit(not np.allclose(attnkit.attention(rows, rows, rows, context=attnkit.Context(threads=2)), 1))
assert os.wait()[1] == 0
"""

LIMIT_ON_A_NEW_THREAD = """
import os, threading, attnkit, numpy as np, torch
torch.set_num_threads(1)
rows, counts = np.ones((1, 512, 4, 64), np.float32), []
def call():
    counts.append(len(os.listdir("/proc/self/task")))
    attnkit.attention(rows, rows, rows)
    counts.append(len(os.listdir("/proc/self/task")))
(thread := threading.Thread(target=call)).start()
thread.join()
assert counts[0] == counts[1], counts
"""

if __name__ == "__main__":
    globals()[sys.argv[1]]()

"""The plug-in under ggml's own tests, and in a ggml that it was not built for."""

import re
import sys

import pytest
from programs import OLDER, PINNED, PLUGIN, run


def count(log, verdict):
    return sum(map(int, re.findall(rf"attnkit: (\d+) times {verdict} ", log)))


def test_a_sample_of_ggmls_own_cases():
    # The cheap shapes, in every type, layout and option.
    sample = r"^hsk=(64|72),hsv=(64|72),nh=4,nr23=\[1,1\],kv=113,nb=3,|^hs=64,.*nb=3,"
    command = [PINNED / "test-backend-ops", "test", "-b", "CPU", "-o", "FLASH_ATTN_EXT", "-p", sample]
    done = run(*command, GGML_BACKEND_PATH=PINNED / PLUGIN)
    passed, cases = map(int, re.search(r"(\d+)/(\d+) tests passed", done.stdout).groups())
    assert passed == cases >= 100
    # If the plug-in computed the reference as well, it would have seen twice as many nodes.
    assert count(done.stderr, "took") == cases
    assert count(done.stderr, "declined") == 0


LOAD = """
import ctypes, sys
ggml = ctypes.CDLL(sys.argv[1], ctypes.RTLD_GLOBAL)
ggml.ggml_backend_dev_by_type.restype = ggml.ggml_backend_load.restype = ctypes.c_void_p
cpu = lambda: ctypes.string_at(ggml.ggml_backend_dev_by_type(0), 128)  # its table of functions
before = cpu()
print("loaded" if ggml.ggml_backend_load(sys.argv[2].encode()) else "refused", "same" if cpu() == before else "wrapped")
"""
HOSTS = {"pinned": PINNED / "libggml.so", "older": OLDER / "host/bin/libggml.so"}
PLUGINS = {"pinned": PINNED / PLUGIN, "older": OLDER / "bin" / PLUGIN}


@pytest.mark.parametrize("host", HOSTS)
@pytest.mark.parametrize("built_for", PLUGINS)
def test_it_is_active_only_in_the_ggml_that_it_was_built_for(host, built_for):
    done = run(sys.executable, "-c", LOAD, HOSTS[host], PLUGINS[built_for])
    (line,) = re.findall("^attnkit: .*", done.stderr, re.M)
    if host == built_for:
        assert done.stdout == "loaded wrapped\n" and line.startswith("attnkit: active")
    else:
        assert done.stdout == "refused same\n" and line.startswith("attnkit: inactive")

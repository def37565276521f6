"""A pretrained model in llama-cpp-python."""

import re
import shutil
import sys

import pytest
from huggingface_hub import snapshot_download
from programs import PINNED, PLUGIN, ROOT, run

PACKAGE = ROOT / "build/llama-cpp/source"
SOURCE = PACKAGE / "vendor/llama.cpp"


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """A folder with the model, the plug-in, and llama-cpp-python as its wheel lays it out: copies, and no links."""
    weights = snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "*.safetensors"])
    home = tmp_path_factory.mktemp("llama")
    run(sys.executable, SOURCE / "convert_hf_to_gguf.py", weights, "--outtype", "f16", "--outfile", home / "model.gguf")
    shutil.copytree(PACKAGE / "llama_cpp", home / "llama_cpp")
    (home / "llama_cpp/lib").mkdir()
    for library in [*PINNED.glob("libggml*.so*"), *PINNED.glob("libllama.so*")]:
        shutil.copy(library, home if library.name == PLUGIN else home / "llama_cpp/lib")
    yield home
    shutil.rmtree(home)


def run_python(home, code, *arguments):
    return run(sys.executable, "-c", code, *arguments, cwd=home, LD_LIBRARY_PATH=home / "llama_cpp/lib")


def manuals_lines():
    return re.search(r"```python\n(.*?)```", (ROOT / "docs/llama-cpp.md").read_text(), re.S)[1]


def test_the_manuals_lines_load_it_into_llama_cpp_python(home):
    ask = 'print(llm("The capital of France is", max_tokens=4, temperature=0)["choices"][0]["text"])'
    done = run_python(home, manuals_lines() + ask)
    assert "Paris" in done.stdout
    assert "attnkit: took FLASH_ATTN_EXT (9/3 heads of 64/64, f16/f16)" in done.stderr


def test_it_loads_itself_when_preloaded():
    start = "import ctypes, sys; ctypes.CDLL(sys.argv[1], ctypes.RTLD_GLOBAL); ctypes.CDLL(None).llama_backend_init()"
    done = run(sys.executable, "-c", start, PINNED / "libllama.so", LD_PRELOAD=PINNED / PLUGIN)
    assert "attnkit: active" in done.stderr


PERPLEXITY = """
import ctypes, pathlib, sys
import llama_cpp, numpy

def perplexity(cache, chunks):
    llm = llama_cpp.Llama("model.gguf", flash_attn=True, logits_all=True, type_k=cache, type_v=cache, verbose=False)
    text, losses = llm.tokenize(pathlib.Path(sys.argv[1]).read_bytes()), []
    for tokens in numpy.reshape(text[: 256 * chunks], (chunks, 256)).tolist():
        llm.reset()
        llm.eval(tokens)
        losses.append(-llm.logits_to_logprobs(llm.scores[:255])[range(255), tokens[1:]].mean())
    return numpy.exp(numpy.mean(losses))

# Any rounding flips some of q4_0's codes, which moves one chunk's perplexity by 2% either way.
runs = [(llama_cpp.GGML_TYPE_F16, 1), (llama_cpp.GGML_TYPE_Q8_0, 1), (llama_cpp.GGML_TYPE_Q4_0, 8)]
stock = [perplexity(*run) for run in runs]
ctypes.CDLL("llama_cpp/lib/libllama.so", ctypes.RTLD_GLOBAL).ggml_backend_load(b"./libggml-attnkit.so")
print(*[perplexity(*run) / theirs for run, theirs in zip(runs, stock)])
"""


def test_perplexity_is_stocks(home):
    done = run_python(home, PERPLEXITY, SOURCE / "CONTRIBUTING.md")
    assert re.findall(r"^attnkit: took .*/(\w+)\)", done.stderr, re.M) == ["f16", "q8_0", "q4_0"]
    f16, q8_0, q4_0 = map(float, done.stdout.split())
    assert (f16, q8_0, q4_0) == (pytest.approx(1, abs=0.003), pytest.approx(1, abs=0.003), pytest.approx(1, abs=0.02))

"""Other people's programs, each run in a process of its own. .ci/llama-cpp builds them."""

import os
import subprocess
from pathlib import Path

ROOT = Path(__file__).parents[3]
PINNED, OLDER = ROOT / "build/llama-ci/bin", ROOT / "build/llama-older"
PLUGIN = "libggml-attnkit.so"


def run(*command, cwd=None, **variables):
    environment = os.environ | {"ATTNKIT_LLAMA_LOG": "1"} | {name: str(value) for name, value in variables.items()}
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-2000:]
    return done

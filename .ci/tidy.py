"""Runs clang-tidy once on each of the project's sources, with the flags of the first given CMake build that has it.

clang-tidy cannot take nvcc's commands, so it sees the CUDA kernels through the emulator's build.
"""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path


def tidy(source: str, build: str) -> bool:
    # The commands may be GCC's.
    flags = ["--extra-arg=-Wno-unknown-warning-option", "--extra-arg=-Wno-ignored-optimization-argument"]
    run = subprocess.run(["clang-tidy", "--quiet", *flags, "-p", build, source], capture_output=True, text=True)
    if run.returncode != 0:
        print(run.stdout + run.stderr, flush=True)
    return run.returncode == 0


def main(builds: list[str]) -> int:
    tracked = {
        str(Path(name).resolve()) for name in subprocess.check_output(["git", "ls-files"], text=True).splitlines()
    }
    sources: dict[str, str] = {}
    for build in builds:
        for entry in json.loads(Path(build, "compile_commands.json").read_text()):
            if entry["file"] in tracked and "-x cu " not in entry["command"]:
                sources.setdefault(entry["file"], build)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        clean = sum(pool.map(tidy, sources, sources.values()))
    print(f"clang-tidy: {clean} of {len(sources)} sources are clean")
    return 0 if clean == len(sources) > 0 else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))

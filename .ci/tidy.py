"""Runs clang-tidy once on each of the project's sources, with the flags of the first given CMake build that has it.

clang-tidy cannot take nvcc's commands, so it sees the CUDA kernels through the emulator's build. A CPU kernel
has a command for each kernel set. It is checked with the last, which has the most code, and with one other in turn.
"""

import json
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path


def tidy(source: str, database: str) -> bool:
    # The commands may be GCC's.
    flags = ["--extra-arg=-Wno-unknown-warning-option", "--extra-arg=-Wno-ignored-optimization-argument"]
    run = subprocess.run(["clang-tidy", "--quiet", *flags, "-p", database, source], capture_output=True, text=True)
    if run.returncode != 0:
        print(run.stdout + run.stderr, flush=True)
    return run.returncode == 0


def main(builds: list[str]) -> int:
    tracked = {
        str(Path(name).resolve()) for name in subprocess.check_output(["git", "ls-files"], text=True).splitlines()
    }
    sources: dict[str, list[dict[str, str]]] = {}
    for build in builds:
        own: dict[str, list[dict[str, str]]] = {}
        for entry in json.loads(Path(build, "compile_commands.json").read_text()):
            if entry["file"] in tracked and "-x cu " not in entry["command"]:
                entry["command"] = entry["command"].replace(" -mstringop-strategy=libcall", "")  # only GCC knows it
                own.setdefault(entry["file"], []).append(entry)
        sources = own | sources
    chosen = [commands[-1] for commands in sources.values()]
    kernels = [commands[:-1] for commands in sources.values() if len(commands) > 1]
    chosen += [others[turn % len(others)] for turn, others in enumerate(kernels)]
    with tempfile.TemporaryDirectory() as database, ThreadPoolExecutor(os.cpu_count()) as pool:
        Path(database, "compile_commands.json").write_text(json.dumps(chosen))
        clean = sum(pool.map(lambda source: tidy(source, database), sources))
    print(f"clang-tidy: {clean} of {len(sources)} sources are clean")
    return 0 if clean == len(sources) > 0 else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))

"""The manual's Python examples run, and its links and paths lead somewhere. .ci/packages builds its C++ example.

A page's blocks run in order, as one program. `<!-- not run: reason -->` before a block leaves it out.
"""

import re
from pathlib import Path

import pytest
import torch
from helpers import torchrun
from pretrained import NAMES, pretrained_folder

import attnkit

ROOT = Path(__file__).parents[1]
PAGES = {
    str(page.relative_to(ROOT)): page.read_text() for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
}
BLOCK = re.compile(r"^(?P<left_out><!-- not run: \S.*? -->\n+)?```(?P<language>\w*)\n(?P<code>(?s:.*?))^```$", re.M)


def program(text):
    """The blocks, each line at its place in the page, so that a traceback points there."""
    code = ""
    for block in BLOCK.finditer(text):
        if block["language"] == "python" and not block["left_out"]:
            code += "\n" * (text.count("\n", 0, block.start("code")) - code.count("\n")) + block["code"]
    return code


def test_blocks_are_found_and_left_out():
    page = "```python\na\n```\n<!-- not run: why -->\n\n```python\nb\n```\n```sh\nc\n```\n```python\nd\n```\n"
    assert program(page) == "\na\n" + "\n" * 10 + "d\n"


@pytest.mark.parametrize("page", [page for page, text in PAGES.items() if program(text)])
def test_examples(page, tmp_path):
    code = program(PAGES[page])
    if NAMES[0] in code and NAMES[0].replace("/", "--") not in pretrained_folder():
        pytest.skip(f"{NAMES[0]} is neither cached nor reachable")
    if "init_process_group" in code:
        (script := tmp_path / "example.py").write_text(code)
        torchrun(2, script)
    else:
        torch.compiler.reset()
        exec(compile(code, ROOT / page, "exec"), {"__name__": "__main__"})


def anchors(text):
    headings = re.findall(r"^#+ (.*)", BLOCK.sub("", text), re.M)
    names = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
    return {f"{name}-{names[:i].count(name)}" if name in names[:i] else name for i, name in enumerate(names)}


@pytest.mark.parametrize("page", PAGES)
def test_links(page):
    prose = re.sub(r"`[^`\n]*`", "", BLOCK.sub("", PAGES[page]))
    for path, anchor in re.findall(r"\]\((?!\w+:)([^)#]*)#?([^)]*)\)", prose):
        target = (ROOT / page).parent / path if path else ROOT / page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target.read_text()), f"{path}#{anchor}"


@pytest.mark.parametrize("page", PAGES)
def test_paths_exist(page):
    folders = r"\.ci|benchmarks|cmake|examples|include|integrations/llama_cpp|python|src|tests"
    paths = re.findall(rf"[` ]((?:{folders})/[\w./-]*)[` ]", PAGES[page])
    assert [path for path in paths if not (ROOT / path).exists()] == []


def test_every_page_is_listed():
    for page in PAGES.keys() - {"README.md"}:
        inside = page.startswith("docs/internals/") and not page.endswith("README.md")
        index, link = ("docs/internals/README.md", Path(page).name) if inside else ("README.md", page)
        assert f"]({link})" in PAGES[index], page


def test_users_can_find_every_name():
    manual = "".join(text for page, text in PAGES.items() if "internals" not in page)
    assert [name for name in attnkit.__all__ if not re.search(rf"\b{name}\b", manual)] == []


def test_the_reference_lists_every_function():
    functions = [name for name in attnkit.__all__ if name.islower()]
    assert [name for name in functions if not re.search(rf"`{name}[`(]", PAGES["docs/operators.md"])] == []

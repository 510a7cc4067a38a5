"""The manual's code runs, its errors read as quoted, and its links lead somewhere."""

import contextlib
import logging
import os
import re
import sys
import types
from pathlib import Path
from unittest import mock

import pytest

import fxplace
from tests.support.ranks.launch import launch

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "benchmarks" / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
ON_RANKS = "# On every rank."


def examples_of(page):
    """Each `python` block, and the error that the page quotes right after it."""
    return re.findall(r"```python\n(.*?)```(?:\s*```text\n(\w+Error: .*?)```)?", page.read_text(), re.DOTALL)


def run(examples, folder):
    module = types.ModuleType("manual")
    with contextlib.chdir(folder), mock.patch.dict(os.environ), mock.patch.dict(sys.modules, manual=module):
        for number, (code, quoted) in enumerate(examples):
            program = compile(code, f"{folder}/example_{number}.py", "exec")
            if not quoted:
                exec(program, vars(module))
                continue
            with pytest.raises(fxplace.FxplaceError) as raised:
                exec(program, vars(module))
                pytest.fail(f"nothing raised {quoted}")
            pattern = ".*".join(map(re.escape, " ".join(quoted.split()).split("...")))
            assert re.fullmatch(pattern, f"{raised.typename}: {raised.value}"), raised.value


@pytest.mark.parametrize("page", list(filter(examples_of, PAGES)), ids=lambda page: page.name)
def test_the_code_runs(page, tmp_path, caplog):
    caplog.set_level(logging.WARNING, "fxplace")  # Put back afterwards, whatever the page sets.
    examples = examples_of(page)
    run([each for each in examples if not each[0].startswith(ON_RANKS)], tmp_path)
    if together := [each for each in examples[1:] if each[0].startswith(ON_RANKS)]:
        launch(2, run, [examples[0], *together], tmp_path)


def test_every_error_has_a_failing_example():
    quoted = {text.partition(":")[0] for _, text in examples_of(ROOT / "docs" / "errors.md") if text}
    assert quoted == {name for name in fxplace.__all__ if name.endswith("Error")}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]

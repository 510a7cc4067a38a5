"""The HTML report, as text and in a browser."""

import html
import json
import os
import re
import shutil
import subprocess
from html.parser import HTMLParser

import pytest
import torch

from fxplace.report.wording import printable
from tests.support.harness import compiled
from tests.support.sample_plans import GPUS, HOSTILE_NAMES, deep_plan, hostile_plan, joined_plan, pipeline_plan

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
needs_chromium = pytest.mark.skipif(CHROMIUM is None, reason="Chromium is not installed")
FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    *(["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []),
]


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.attributes, self.texts = set(), set(), []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, data):
        self.texts.append(data)


def report_of(plan, folder):
    return (plan.dump(folder) / "report.html").read_text(encoding="utf-8")


def in_browser(text, folder, expression):
    """Lays the page out, and returns the value of a JavaScript expression."""
    probe = f"<script>document.body.dataset.probe = JSON.stringify({expression})</script>"
    path = folder / "probed.html"
    path.write_text(text + probe, encoding="utf-8")
    settings = [f"--user-data-dir={folder / 'profile'}", "--window-size=1100,900", "--dump-dom"]
    shown = subprocess.run([CHROMIUM, *FLAGS, *settings, path.as_uri()], capture_output=True, check=True, timeout=120)
    return json.loads(html.unescape(re.search(r'data-probe="([^"]*)"', shown.stdout.decode())[1]))


def test_it_has_every_section_and_fetches_nothing(tmp_path):
    text = report_of(joined_plan(), tmp_path)
    titles = ["Placement", "Timeline", "Memory over one step", "Largest transfers", "Joins"]
    assert re.findall("<h2>(.*?)</h2>", text) == titles
    assert "The pipeline drains at" in text
    assert {"cuda:0 > cuda:1", "cuda:1 > cuda:0", "0-1", "native_batch_norm_backward"} <= set(Page(text).texts)
    assert not re.search(r"https?:|src=|url\(|@import|<script", text)


def test_a_near_budget_is_drawn():
    assert "budget 32.0 KiB" in Page(pipeline_plan(memory="32KiB")._repr_html_()).texts


def test_hostile_names_stay_text(tmp_path):
    page, plain = Page(report_of(hostile_plan(), tmp_path)), Page(report_of(joined_plan(), tmp_path))
    assert set(map(printable, HOSTILE_NAMES)) <= set(page.texts)
    assert r'/data/<b>"odd"\npath.py:1' in page.texts
    assert (page.tags - {"code"}, page.attributes) == (plain.tags - {"code"}, plain.attributes)


@pytest.mark.parametrize("function", [lambda x: x, lambda x: x + 1, lambda x: None])
def test_a_step_with_no_modules_has_a_report(tmp_path, function):
    plan = compiled(function, devices=GPUS).plan(torch.ones(2))
    assert "Bottleneck" in report_of(plan, tmp_path)


@pytest.mark.slow
@needs_chromium
@pytest.mark.parametrize("build", [hostile_plan, deep_plan])
def test_a_browser_lays_it_out_legibly(tmp_path, build):
    text = report_of(build(), tmp_path)
    seen = in_browser(
        text,
        tmp_path,
        """(() => {
            const all = selector => [...document.querySelectorAll(selector)];
            const box = each => each.getBoundingClientRect();
            const frame = box(document.querySelector(".fx-timeline"));
            const labels = all(".fx-lane > text:first-child"), boxes = labels.map(box);
            return {
                lanes: labels.map(label => label.textContent),
                clipped: boxes.filter(each => each.left < frame.left - 1).length,
                overlapping: boxes.filter((each, index) => index && each.top < boxes[index - 1].bottom - 2).length,
                colours: new Set(all(".fx-chips span").map(chip => getComputedStyle(chip).backgroundColor)).size,
                curves: all("figure svg > path:first-child").filter(curve => box(curve).height > 10).length,
                overflows: document.documentElement.scrollWidth > innerWidth,
                height: document.documentElement.scrollHeight,
                foreign: all("img, script").length - 1,
            };
        })()""",
    )
    assert seen.pop("lanes")[:5] == [*GPUS, "cuda:0 > cuda:1"]
    assert seen.pop("curves") >= len(GPUS)
    assert seen.pop("height") < 2000
    assert seen == {"clipped": 0, "overlapping": 0, "colours": len(GPUS), "overflows": False, "foreign": 0}
    assert len(text) < 200_000


@needs_chromium
def test_a_notebook_keeps_its_own_styles(tmp_path):
    notebook = '<!DOCTYPE html><main><h2>a</h2><p class="fx-notes">b</p><table><tr><td>c</table><svg></svg></main>'
    styles = """[document.body, ...document.querySelectorAll("main *")].map(each => {
        const style = getComputedStyle(each);
        return ["color", "background", "font", "margin", "padding", "border", "display"].map(key => style[key]);
    })"""
    fragment = pipeline_plan()._repr_html_()
    assert in_browser(notebook + fragment, tmp_path, styles) == in_browser(notebook, tmp_path, styles)

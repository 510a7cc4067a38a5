"""Writes every file needed to inspect a plan into one folder."""

import os
from pathlib import Path

from fxplace.errors import FxplaceError
from fxplace.planning.compiled_plan import CompiledPlan
from fxplace.report.dump.dot import as_dot
from fxplace.report.dump.listing import PASS_HEADING, as_pass_listing, python_listing
from fxplace.report.dump.page import as_page
from fxplace.report.dump.perfetto import as_trace
from fxplace.report.dump.rule_fitting import as_placement_file
from fxplace.report.summary import as_text


def write_files(plan: CompiledPlan, folder: Path) -> Path:
    files = _contents(plan)
    try:
        folder = Path(os.path.expanduser(folder))
        folder.mkdir(parents=True, exist_ok=True)
        for path in folder.glob("[0-9][0-9]-*.txt"):
            if path.name not in files and _is_pass_listing(path):
                path.unlink()
        for name, text in files.items():
            (folder / name).write_bytes(text.encode())
    except (OSError, ValueError, RuntimeError) as cause:
        path, reason = getattr(cause, "filename", None) or folder, getattr(cause, "strerror", None) or cause
        raise FxplaceError(
            f"cannot dump the plan into {folder}: {path}: {reason}. Name a folder that you can write to."
        ) from cause
    return folder


def _contents(plan: CompiledPlan) -> dict[str, str]:
    listings = {
        f"{number:02}-{name}.txt": as_pass_listing(name, graph, plan.script)
        for number, (name, graph) in enumerate(plan.replay_passes())
    }
    return listings | {
        "summary.txt": as_text(plan) + "\n",
        "placed.py": python_listing(plan),
        "graph.dot": as_dot(plan),
        "trace.json": as_trace(plan),
        "placement.toml": as_placement_file(plan),
        "report.html": as_page(plan),
    }


def _is_pass_listing(path: Path) -> bool:
    """An earlier plan may have run other passes. A file of the user's with such a name lacks the heading."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(PASS_HEADING)) == PASS_HEADING.encode()

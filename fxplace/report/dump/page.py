"""The HTML report. It has no scripts and fetches nothing."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from html import escape
from importlib import resources

from fxplace.config.devices import Devices
from fxplace.config.rules import PHASES
from fxplace.config.units import format_bytes, format_seconds
from fxplace.planning.compiled_plan import CompiledPlan
from fxplace.report.bottleneck import bottleneck
from fxplace.report.dump import charts
from fxplace.report.dump.palette import device_colours
from fxplace.report.outline import outline
from fxplace.report.summary import join_sites, notes
from fxplace.report.usage import span_kind
from fxplace.report.wording import counted, module_label

_MOST_TRANSFERS = 10
_KINDS = ("forward", "backward", "input_grad", "weight_grad", "update", "copy")


def as_page(plan: CompiledPlan) -> str:
    return (
        '<!DOCTYPE html>\n<html lang="en">\n<head>\n<meta charset="utf-8">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n<link rel="icon" href="data:,">\n'
        f"<title>fxplace plan</title>\n</head>\n<body>\n{as_fragment(plan)}\n</body>\n</html>\n"
    )


def as_fragment(plan: CompiledPlan) -> str:
    """Every style applies only inside the report's own element, so that it can sit in a notebook."""
    style = resources.files("fxplace.report.dump").joinpath("page.css").read_text(encoding="utf-8")
    sections = {
        "Placement": _placement_map(plan),
        "Timeline": f'{_legend(plan)}<div class="fx-wide">{charts.timeline(plan)}</div>',
        "Memory over one step": f'<div class="fx-curves">{charts.memory_curves(plan)}</div>',
        "Largest transfers": _largest_transfers(plan),
        "Joins": _joins(plan),
    }
    parts = [
        f"<style>\n{style}</style>",
        _figures(plan),
        f'<p class="fx-bottleneck"><b>Bottleneck.</b> {_with_code(bottleneck(plan))}</p>',
        f'<p class="fx-notes">{escape(" ".join(notes(plan)))}</p>',
        *(f"<section><h2>{title}</h2>\n{body}</section>" for title, body in sections.items()),
    ]
    # The last two classes stop notebooks from typesetting names that hold dollar signs.
    return '<div class="fxplace-plan tex2jax_ignore mathjax_ignore">\n' + "\n".join(parts) + "\n</div>"


def _with_code(sentence: str) -> str:
    return re.sub(r"`([\w=-]+|\w+=&quot;[\w-]+&quot;)`", r"<code>\1</code>", escape(sentence))


def _figures(plan: CompiledPlan) -> str:
    strategy = plan.strategy
    figures = {
        "predicted step": format_seconds(plan.simulation.step_time),
        "devices at work": f"{len(plan.busy_devices)} of {len(plan.options.devices)}",
        "micro-batches": str(strategy.microbatches),
        **({"schedule": strategy.policy} if strategy.microbatches > 1 else {}),
        "transferred": format_bytes(sum(transfer.nbytes for transfer in plan.transfers)),
    }
    cells = "".join(f"<div><b>{value}</b>{name}</div>" for name, value in figures.items())
    return f'<div class="fx-figures">{cells}</div>'


def _placement_map(plan: CompiledPlan) -> str:
    rows = outline(plan, most_rows=12 + 2 * len(plan.options.devices))
    phases = [phase for phase in PHASES if any(phase in row.places for row in rows)]
    headings = [phase if phase != "update" or plan.is_training else "weights" for phase in phases]
    colours = device_colours(plan)
    order = {device: position for position, device in enumerate(plan.options.devices)}
    cells = (
        [escape(row.label), *(_chips(row.places.get(phase, ()), order, colours) for phase in phases)] for row in rows
    )
    return _table(["module", *headings], cells, "fx-map")


def _chips(places: Iterable[Devices], order: Mapping[str, int], colours: Mapping[str, str]) -> str:
    """A chip for each place. Replicas share one, in the colour of the first, or of both if they are two."""
    chips = []
    for devices in sorted(places, key=lambda devices: ([order.get(name, -1) for name in devices], devices)):
        first, last = colours[devices[0]], colours[devices[-1]]
        fill = f"linear-gradient(90deg,{first} 50%,{last} 50%)" if len(devices) == 2 else first
        label = " + ".join(devices) if len(devices) < 3 else f"{len(devices)} replicas from {devices[0]}"
        chips.append(f'<span style="background:{fill}" title="{escape(", ".join(devices))}">{escape(label)}</span>')
    return f'<div class="fx-chips">{"".join(chips)}</div>'


def _legend(plan: CompiledPlan) -> str:
    kinds = {span_kind(span, plan) for span in plan.simulation.spans}
    keys = "".join(f'<span><i class="fx-{kind}"></i>{kind}</span>' for kind in _KINDS if kind in kinds)
    numbers = "Numbers are micro-batches. " if plan.strategy.microbatches > 1 else ""
    numbers += "Pale boxes belong to the next batch. " * plan.options.staleness
    return f'<p class="fx-legend">{keys}<span>{numbers}Point at a box for its task.</span></p>'


def _largest_transfers(plan: CompiledPlan) -> str:
    if not plan.transfers:
        return "<p>Nothing crosses between devices.</p>"
    nbytes: Counter[tuple[str, ...]] = Counter()
    copies: Counter[tuple[str, ...]] = Counter()
    names = {
        node.name: plan.script.slots[node.meta["read"].index].name
        for node in plan.graph.find_nodes(op="placeholder")
        if node.meta["read"].kind == "tensor"
    }
    for each in plan.transfers:
        value = module_label(names.get(each.value, each.value))
        key = (value, module_label(each.module), each.phase, f"{each.source} > {each.target}")
        nbytes[key] += each.nbytes
        copies[key] += 1
    cells = [
        [*map(escape, key), str(copies[key]), format_bytes(total)] for key, total in nbytes.most_common(_MOST_TRANSFERS)
    ]
    table = _table(["value", "from module", "needed by", "link", "copies", "bytes a step"], cells, "fx-transfers")
    rest = [total for _, total in nbytes.most_common()[_MOST_TRANSFERS:]]
    more = f'<p class="fx-notes">And {counted(len(rest), "other")}, {format_bytes(sum(rest))} in all.</p>'
    return table + (more if rest else "")


def _joins(plan: CompiledPlan) -> str:
    if plan.strategy.microbatches == 1:
        return "<p>The step runs as one micro-batch, so there is nothing to join.</p>"
    if not plan.joins:
        return "<p>No op needs the whole batch at once.</p>"
    cells = []
    for site in join_sites(plan):
        names = (site.op, module_label(site.module), site.source)
        cells.append([*map(escape, names), "yes" if site.stalls else "no", format_bytes(site.nbytes)])
    return _table(["op", "module", "source", "drains the pipeline", "bytes"], cells, "fx-joins")


def _table(headings: list[str], rows: Iterable[list[str]], kind: str) -> str:
    """The cells are HTML already."""
    head = "".join(f"<th>{heading}</th>" for heading in headings)
    body = "\n".join(f"<tr>{''.join(f'<td>{cell}</td>' for cell in row)}</tr>" for row in rows)
    table = f'<table class="{kind}"><thead><tr>{head}</tr></thead><tbody>\n{body}</tbody></table>'
    return f'<div class="fx-wide">{table}</div>'

"""The placement file: `placement` is a list of `{select, device}`, in TOML or JSON."""

import json
import os
from collections.abc import Iterable, Sequence
from typing import Any

from fxplace.config.devices import Devices
from fxplace.config.files import read_document
from fxplace.config.rules import Rule, parse_rule
from fxplace.errors import PlacementError, suggestion

PLACEMENT_FILE_VERSION = 1
_EXAMPLE = '{select = "layers.0", device = "cuda:0"}'


def read_rules(path: str | os.PathLike[str], devices: Sequence[str]) -> list[Rule]:
    document = read_document(path, PlacementError)
    place = str(path)
    try:
        _check_table(document, required=["placement"], optional=["version"])
        if document.get("version", PLACEMENT_FILE_VERSION) != PLACEMENT_FILE_VERSION:
            raise PlacementError(
                f"has version {document['version']!r}, and this fxplace reads {PLACEMENT_FILE_VERSION}. Upgrade it."
            )
        if not isinstance(document["placement"], list):
            raise PlacementError(f'"placement" must be a list of entries like {_EXAMPLE}.')
        rules = []
        for number, entry in enumerate(document["placement"], start=1):
            place = f"{path}, entry {number}"
            _check_table(entry, required=["select", "device"], optional=[])
            rules.append(parse_rule(entry["select"], entry["device"], devices))
    except PlacementError as error:
        raise PlacementError(f"{place}: {error}") from None
    return rules


def format_rules(rules: Iterable[tuple[str, Devices]]) -> str:
    """The TOML text that `read_rules` reads back."""
    lines = [
        "# Later rules win. Pass this file's path as `placement=`.",
        f"version = {PLACEMENT_FILE_VERSION}",
        "placement = [",
    ]
    for selector, devices in rules:
        target = devices[0] if len(devices) == 1 else list(devices)
        # JSON's strings and arrays are TOML's too, but for the delete character.
        quoted = json.dumps(selector, ensure_ascii=False).replace("\x7f", "\\u007f")
        lines.append(f"    {{ select = {quoted}, device = {json.dumps(target)} }},")
    return "\n".join([*lines, "]", ""])


def _check_table(table: Any, required: list[str], optional: list[str]) -> None:
    wanted = " and ".join(f'"{key}"' for key in required)
    if not isinstance(table, dict):
        raise PlacementError(f"expected a table with {wanted}, and found a {type(table).__name__}.")
    for key in table:
        if key not in required + optional:
            raise PlacementError(f'unknown key "{key}".{suggestion(key.lower(), required + optional)} Use {wanted}.')
    for key in required:
        if key not in table:
            raise PlacementError(f'the key "{key}" is missing. An entry of "placement" reads {_EXAMPLE}.')

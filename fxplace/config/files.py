"""Reading the TOML and JSON files that users keep. They are data: nothing in them is evaluated."""

import codecs
import contextlib
import json
import os
import tomllib
from pathlib import Path
from typing import Any

from fxplace.config import limits
from fxplace.config.units import format_bytes
from fxplace.errors import FxplaceError


def read_document(path: str | os.PathLike[str], error: type[FxplaceError]) -> Any:
    """Parse a file by its suffix, else by its first character. Any fault becomes an `error` that names it."""
    try:
        with Path(os.path.expanduser(path)).open("rb") as file:
            raw = file.read(limits.MAX_FILE_BYTES + 1)
    except (OSError, ValueError) as cause:
        raise error(f"{path}: cannot be read ({getattr(cause, 'strerror', cause)}). Check the path.") from cause
    if len(raw) > limits.MAX_FILE_BYTES:
        raise error(f"{path}: is larger than the limit of {format_bytes(limits.MAX_FILE_BYTES)}. Check the path.")
    try:
        text = raw.decode("utf-16" if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
    except UnicodeDecodeError as cause:
        raise error(f"{path}: byte {cause.start} is not UTF-8 text. Save the file as UTF-8.") from cause
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    suffix = Path(path).suffix.lower()
    is_json = suffix == ".json" or (suffix != ".toml" and text.lstrip().startswith("{"))
    try:
        return json.loads(text, object_pairs_hook=_without_repeats) if is_json else tomllib.loads(text)
    except (ValueError, RecursionError) as cause:
        raise error(f"{path}: is not valid {'JSON' if is_json else 'TOML'}: {cause}. Mend the syntax.") from cause


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    table: dict[str, Any] = {}
    for key, value in pairs:
        if key in table:
            raise ValueError(f'the key "{key}" is given twice')
        table[key] = value
    return table


def replace_text(path: Path, text: str) -> None:
    """An existing file is replaced only once the new one is whole."""
    draft = path.parent / f".{path.name}.{os.getpid()}"
    try:
        draft.write_text(text, encoding="utf-8")
        draft.replace(path)
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()

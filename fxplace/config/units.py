"""Bytes and seconds, as people write them."""

import math
import re

from fxplace.errors import FxplaceError

_BYTES = {"": 1, "b": 1}
for _power, _prefix in enumerate("kmgt", start=1):
    _BYTES |= {f"{_prefix}b": 1000**_power, f"{_prefix}ib": 1024**_power}


def parse_bytes(size: object) -> int:
    """Read a positive size such as `2**30` or `"20GiB"`."""
    amount = math.nan
    if isinstance(size, str):
        match = re.fullmatch(r"\s*(\d+(?:\.\d*)?(?:e\d+)?)\s*([a-z]*)\s*", size.lower())
        if match and match[2] in _BYTES:
            amount = float(match[1]) * _BYTES[match[2]]
    elif isinstance(size, int | float) and not isinstance(size, bool):
        amount = size
    if not 1 <= amount < math.inf:
        raise FxplaceError(f'memory={size!r} is not a size. Give a positive number of bytes, "20GiB" or "512MB".')
    return int(amount)


def format_bytes(nbytes: float) -> str:
    for unit, size in (("TiB", 2**40), ("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if nbytes >= size:
            return f"{nbytes / size:.1f} {unit}"
    return f"{nbytes:.0f} B"


def format_seconds(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:.2f} s"
    return f"{seconds * 1e3:.1f} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.0f} us"

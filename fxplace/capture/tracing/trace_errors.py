"""Tells the step's own errors, which eager would raise too, from failures of the trace."""

import re

from fxplace.core import torch_compat
from fxplace.errors import CaptureError, FxplaceError

_OF_A_TRACE = re.compile(
    r"\b(FakeTensor|Sym(Int|Float|Bool)|[Mm]eta (tensor|kernel)s?)\b|not allocated yet|symbolic sizes"
)


def is_trace_only(error: BaseException) -> bool:
    if isinstance(error, torch_compat.TRACE_ONLY_ERRORS) or torch_compat.is_from_fake_kernel(error):
        return True
    return isinstance(error, RuntimeError | TypeError | AssertionError) and bool(_OF_A_TRACE.search(str(error)))


def for_the_user(error: Exception, line: str) -> Exception:
    if is_trace_only(error) and not isinstance(error, FxplaceError):
        return explain(error, line)
    if not isinstance(error, FxplaceError):
        error.add_note(f"It comes from {line}.")
    return error


def explain(error: BaseException, line: str) -> CaptureError:
    reason = str(error).strip().partition("\n")[0]
    if isinstance(error, torch_compat.GuardOnDataDependentSymNode):
        message = "a size depends on the data in a way that cannot be planned for. Use `torch.where`"
    elif isinstance(error, torch_compat.TRACE_ONLY_ERRORS):
        message = f"{error} needs a tensor's values. Pass those as Python lists, or move it out of the step"
    elif torch_compat.is_from_fake_kernel(error):
        message = (
            f"an op's fake kernel failed ({reason}). If eager runs it, mend that with `torch.library.register_fake`"
        )
    else:
        message = f"this cannot be traced ({type(error).__name__}: {reason}). If eager runs it, move it out of the step"
    explained = CaptureError(f"{line}: {message}.")
    explained.__cause__ = error
    return explained

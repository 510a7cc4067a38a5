"""Tells the step's own errors, which eager would raise too, from failures of the trace."""

import re
import traceback

from fxplace.capture.python.authorship import Author, author_of_file, blame
from fxplace.capture.recorder import Recorder
from fxplace.core import torch_compat
from fxplace.errors import CaptureError, FxplaceError

_OF_A_TRACE = re.compile(
    r"\b(FakeTensor|SymbolicScalar|Sym(Int|Float|Bool)|[Mm]eta (tensor|kernel)s?)\b|not allocated yet|symbolic sizes"
)


def is_trace_only(error: BaseException) -> bool:
    if isinstance(error, torch_compat.TRACE_ONLY_ERRORS) or torch_compat.is_from_fake_kernel(error):
        return True
    return isinstance(error, RuntimeError | TypeError | AssertionError) and bool(_OF_A_TRACE.search(str(error)))


def for_the_user(error: Exception, recorder: Recorder) -> Exception:
    lines = [(frame.filename, frame.lineno or 0) for frame in reversed(traceback.extract_tb(error.__traceback__))]
    if isinstance(error, FxplaceError):
        return error
    if is_trace_only(error) or author_of_file(lines[0][0]) is Author.TORCH:
        return explain(error, blame(lines) or recorder.definition)
    error.args = tuple(recorder.guessed_text(arg) if isinstance(arg, str) else arg for arg in error.args)
    return error


def explain(error: BaseException, line: str) -> CaptureError:
    reason = str(error).strip().partition("\n")[0]
    if isinstance(error, torch_compat.GuardOnDataDependentSymNode):
        message = "a branch or size depends on the data in a way that cannot be checked. Use `torch.where` or a mask"
    elif isinstance(error, torch_compat.TRACE_ONLY_ERRORS):
        message = f"{error} needs a tensor's values. Pass those as Python lists, or move it out of the step"
    elif torch_compat.is_from_fake_kernel(error):
        message = (
            f"an op's fake kernel failed ({reason}). If eager runs it, mend that with `torch.library.register_fake`"
        )
    elif found := re.search(r"HigherOrderOperator (\w+)", str(error)):
        message = f"`{found[1]}` takes a function, and cannot be placed. Write it with ordinary ops, such as a mask"
    else:
        message = f"this cannot be traced ({type(error).__name__}: {reason}). If eager runs it, move it out of the step"
    explained = CaptureError(f"{line}: {message}.")
    explained.__cause__ = error
    return explained

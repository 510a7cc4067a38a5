"""Progress for long compiles: a spinner on a terminal, and nothing in a log."""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator

_QUIET_SECONDS = 1.0
_one_spinner = threading.Lock()


@contextlib.contextmanager
def showing_progress(title: str) -> Iterator[Callable[[str], None]]:
    """Yields a function that names the present stage. Nothing shows for work that ends within a second."""
    if not (sys.stderr and sys.stderr.isatty() and _one_spinner.acquire(blocking=False)):
        yield lambda _: None
        return
    # Imported late, to keep it out of the start-up of every batch job.
    from rich.console import Console
    from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

    columns = (SpinnerColumn(), TextColumn("{task.description}", markup=False), TimeElapsedColumn())
    progress = Progress(
        *columns, console=Console(stderr=True), transient=True, redirect_stdout=False, redirect_stderr=False
    )
    task = progress.add_task(f"fxplace: {title}")
    timer = threading.Timer(_QUIET_SECONDS, progress.start)
    timer.start()
    try:
        yield lambda stage: progress.update(task, description=f"fxplace: {title}: {stage}")
    finally:
        timer.cancel()
        timer.join()
        if progress.live.is_started:
            progress.stop()
        _one_spinner.release()

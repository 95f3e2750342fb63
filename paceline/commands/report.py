"""`paceline report` writes the report of a run, or one that compares several runs."""

import logging

from paceline.report.page import render
from paceline.report.plots import STYLES
from paceline.runs.stored import open_run
from policy.base.errors import PacelineError
from policy.base.storage import open_path, write_whole

log = logging.getLogger("paceline")

MOST_RUNS = STYLES
"""Each run in a comparison needs a colour of its own."""


def write_report(folders: list[str], output: str | None) -> str:
    """Writes the report, and returns its path. `output` is a file or a folder, and by default the first run's."""
    if len(folders) > MOST_RUNS:
        raise PacelineError(f"A report compares up to {MOST_RUNS} runs, and {len(folders)} were named. Name fewer.")
    runs = [open_run(folder) for folder in folders]
    file = open_path(output).expanduser() if output else runs[0].path
    if file.is_dir():
        file /= "report.html" if len(runs) == 1 else "comparison.html"
    page = render(runs)
    for run in runs:
        for loss in run.losses():
            log.warning(loss)
    try:
        write_whole(file, page)
    except OSError as error:
        raise PacelineError(f"Cannot write {file}: {error.strerror}. Name another file with --output.") from None
    return str(file)

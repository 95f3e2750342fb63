"""Tells the user of a run that an error has ended what is saved, and what to type next."""

from learner.saves import whole_steps
from paceline.driver.divergence import Diverged
from paceline.runs.folder import RunFolder
from policy.base.errors import DiskFull, GivenUp, PacelineError
from policy.base.storage import using


def add_advice(error: Exception, folder: RunFolder) -> None:
    """Adds a note to the error. The command line prints it after the message, and a traceback as its last line."""
    # These errors say how to go on by themselves.
    if isinstance(error, GivenUp | Diverged):
        return
    try:
        with using(folder.path):
            saved = max(whole_steps(folder.checkpoints), default=0)
    except (OSError, PacelineError):
        error.add_note("Once the cause is mended, the same command resumes from the last checkpoint.")
        return

    state = f"The checkpoint of step {saved} is safe." if saved else "No step has been saved."
    outcome = "the same command resumes from there" if saved else "the same command starts again"
    if isinstance(error, DiskFull):
        keep = folder.config.checkpoint.keep
        # A lower setting helps only if the resume has an unfinished save to clear away, which gives it room to begin.
        fewer = f", or lower checkpoint.keep={keep}" if saved and keep != 1 and folder.is_saving else ""
        room = "all its" if keep == "all" else keep + 1
        error.add_note(f"{state} A run needs room for {room} checkpoints. Free some space{fewer}, and {outcome}.")
    elif isinstance(error, PacelineError):
        error.add_note(f"{state} Once the cause is mended, {outcome}.")
    else:
        error.add_note(f"An unforeseen {type(error).__name__} has ended the run. {state} To try again, {outcome}.")

"""The command line."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from paceline.recipe import load_config
from paceline.runs.log import redact
from paceline.training import train
from policy.errors import PacelineError

# typer's own tracebacks can show local variables, and with them secrets.
app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)


@app.callback()
def _paceline() -> None:
    """Train language models with GRPO on Ray actors."""


@app.command("train", context_settings={"ignore_unknown_options": True, "help_option_names": ["-h", "--help"]})
def _train(arguments: Annotated[list[str] | None, typer.Argument(metavar="[RECIPE] [key=value ...]")] = None) -> None:
    """Train a model, or resume the run of the same name.

    RECIPE is a YAML file or a shipped recipe: quickstart or gsm8k. With neither a recipe nor model.name, the
    quickstart runs. Each key=value overrides one setting, such as steps=20 or rl.group_size=16.
    """
    try:
        train(load_config(*arguments or []))
    except PacelineError as error:
        print(f"error: {redact(str(error))}", file=sys.stderr)
        raise typer.Exit(1) from None
    except KeyboardInterrupt:
        print("Interrupted. The same command resumes from the last checkpoint.", file=sys.stderr)
        raise typer.Exit(130) from None


def main() -> None:
    """What `run.py` calls: `paceline train` with the script's arguments."""
    typer.main.get_group(app).commands["train"](prog_name=f"python {Path(sys.argv[0]).name}")

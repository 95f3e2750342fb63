"""Puts the report together. Text from users and models reaches the page as JSON or through autoescaping."""

import base64
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader

from paceline.report import summary
from paceline.report.excerpts import training_steps
from paceline.report.fitting import as_json
from paceline.report.held_out import held_out
from paceline.report.kept_steps import kept_steps
from paceline.report.labels import run_labels, run_names
from paceline.report.plots import line_plots
from paceline.report.run_settings import Settings, changed_from_defaults, differences, judges_of, read_settings
from paceline.report.series import rows_with
from paceline.report.time_plot import time_plot
from paceline.runs.stored import StoredRun
from policy.base.metric_names import Metric
from policy.base.storage import is_remote

WEB = Path(__file__).with_name("web")
# All runs in a report divide these two between them. With Plotly's 5 MB and the plots, the file then stays under 10 MB.
TRAINING_EPISODE_BYTES = 2_700_000
HELD_OUT_EPISODE_BYTES = 800_000


def render(runs: Sequence[StoredRun]) -> bytes:
    """Returns the HTML of a report on one run, or of one that compares several."""
    from plotly.offline import get_plotlyjs

    names = run_names([str(run.path) if is_remote(str(run.path)) else os.path.abspath(run.path) for run in runs])
    labels = run_labels(names)
    settings = [read_settings(run) for run in runs]
    data = {"plots": _plots(runs, labels), "runs": _answers(runs, labels, settings)}
    summaries = [
        {
            "name": name,
            "label": label,
            "warnings": summary.warnings(run),
            "inputs": summary.inputs(of_run),
            "results": summary.results(run),
            "progress": summary.progress(run),
        }
        for run, name, label, of_run in zip(runs, names, labels, settings, strict=True)
    ]
    template = Environment(loader=FileSystemLoader(WEB), autoescape=True).get_template("page.html")
    page = template.render(
        runs=summaries,
        settings=differences(settings) if len(runs) > 1 else changed_from_defaults(settings[0]),
        data=as_json(data),
        plotly=get_plotlyjs(),
        import_map=as_json({"imports": _modules()}),
    )
    return page.encode(errors="replace")


def _plots(runs: Sequence[StoredRun], labels: Sequence[str]) -> list[dict[str, Any]]:
    times = [time_plot(run.metrics, labels[index], len(runs), index) for index, run in enumerate(runs)]
    lines = line_plots({label: run.metrics for label, run in zip(labels, runs, strict=True)})
    # The page draws them in this order, and the times come first in the last section.
    earlier = [plot for plot in lines if plot["section"] != "speed"]
    return [*earlier, *filter(None, times), *(plot for plot in lines if plot["section"] == "speed")]


def _answers(runs: Sequence[StoredRun], labels: Sequence[str], settings: Sequence[Settings]) -> list[dict[str, Any]]:
    steps = kept_steps([run.metrics for run in runs])
    answers = []
    for run, label, of_run, kept in zip(runs, labels, settings, steps, strict=True):
        judges = judges_of(of_run)
        answers.append(
            {
                "label": label,
                "judges": judges,
                "stepCount": len(rows_with(run.metrics, Metric.STEP_TIME)),
                "promptsPerStep": of_run["rl.prompts_per_step"],
                "steps": training_steps(run, kept, judges, TRAINING_EPISODE_BYTES // len(runs)),
                "heldOut": held_out(run, judges, HELD_OUT_EPISODE_BYTES // len(runs)),
            }
        )
    return answers


def _modules() -> dict[str, str]:
    """Returns each of the page's modules as a data URL, by the name under which the others import it.

    So the browser runs the very files that `make check` checks, from one file and without a bundler.
    """
    return {
        f"report/{file.name}": f"data:text/javascript;base64,{base64.b64encode(file.read_bytes()).decode()}"
        for file in sorted(WEB.glob("*.js"))
    }

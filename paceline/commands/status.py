"""`paceline status` and `paceline scale`, as they run in the user's shell."""

import re

from rich.console import Console
from rich.table import Table

from cluster.chips import counted
from cluster.plan.layout import MOST_SAMPLERS
from paceline.control.channel import ask
from paceline.metrics.formatting import duration
from policy.base.errors import PacelineError


def scale(run: str, arguments: list[str], address: str | None) -> None:
    counts = {}
    for argument in arguments:
        if not (match := re.fullmatch(r"(?:cluster\.)?(samplers|scorers|environments)=([0-9]{1,9})", argument)):
            raise PacelineError(
                f"A live run cannot take {argument}. Write samplers=N, scorers=N or environments=N, after the run's "
                "name."
            )
        if not 1 <= int(match[2]) <= MOST_SAMPLERS:
            raise PacelineError(f"{argument} is not allowed. Use 1 to {MOST_SAMPLERS}.")
        counts[match[1]] = int(match[2])
    status = ask(run, counts, address)
    # The driver may be of a release that knows no environments, and then it has ignored their number.
    environments = status.get("environments")
    if "environments" in counts and not environments:
        raise PacelineError(f"{status['name']} has no environments.")
    roles = [counted(status["samplers"], "sampler"), counted(status["scorers"], "scorer")]
    if environments:
        roles.append(counted(environments, "environment"))
    print(
        f"{status['name']} is going to {', '.join(roles[:-1])} and {roles[-1]}. "
        "It trains on with those that are ready: see `paceline status`."
    )


def show_status(run: str, address: str | None) -> None:
    status = ask(run, {}, address)
    left = None if status["left_s"] is None else f"{duration(status['left_s'])} left"
    parts = f"step {status['step']}/{status['steps']}", left, status["activity"]
    print(f"{status['name']}: {', '.join(filter(None, parts))}\n{status['folder']}")
    if status["actors"]:
        table = Table("actor", "state", "node", "pid", "version", "load", box=None, pad_edge=False)
        for actor in status["actors"]:
            node = actor["host"] and f"{actor['host']} {actor['node'][:8]}"
            cells = actor["name"], actor["state"], node, actor["pid"], actor["version"]
            load = counted(actor["episodes"], "episode") if actor["episodes"] else "idle"
            table.add_row(
                *("-" if cell is None else str(cell) for cell in cells), load if actor["state"] == "ready" else "-"
            )
        print()
        Console(markup=False, highlight=False, width=200).print(table)
    if status["bottleneck"]:
        print(f"\nBottleneck: {status['bottleneck']}")

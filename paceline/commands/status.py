"""`paceline status` and `paceline scale`, as they run in the user's shell."""

import re

from rich.console import Console
from rich.table import Table

from cluster.chips import counted
from cluster.plan.layout import MOST_SAMPLERS
from paceline.control.channel import Reply, ask
from paceline.metrics.formatting import duration
from policy.base.errors import PacelineError


def scale(run: str, arguments: list[str], address: str | None) -> None:
    counts = {}
    for argument in arguments:
        match = re.fullmatch(r"(?:cluster\.)?(samplers|max_samplers|scorers|environments)=([0-9]{1,9})", argument)
        if not match:
            raise PacelineError(
                f"A live run cannot take {argument}. Write samplers=N, max_samplers=N, scorers=N or environments=N, "
                "after the run's name."
            )
        if not 1 <= int(match[2]) <= MOST_SAMPLERS:
            raise PacelineError(f"{argument} is not allowed. Use 1 to {MOST_SAMPLERS}.")
        counts[match[1]] = int(match[2])
    status = ask(run, counts, address)
    # The driver may be of a release that knows no environments, and then it has ignored their number.
    environments = status.get("environments")
    if "environments" in counts and not environments:
        raise PacelineError(f"{status['name']} has no environments.")
    if "max_samplers" in counts and "max_samplers" not in status:
        raise PacelineError(f"{status['name']} runs an earlier paceline, which has no max_samplers. Use samplers=N.")
    roles = [counted(status["samplers"], "sampler"), counted(status["scorers"], "scorer")]
    if environments:
        roles.append(counted(environments, "environment"))
    print(
        f"{status['name']} is going to {', '.join(roles[:-1])} and {roles[-1]}. "
        "It trains on with those that are ready: see `paceline status`."
    )
    _show_self_scaling(status)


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
            can_work = actor["state"] in ("ready", "leaving")
            table.add_row(*("-" if cell is None else str(cell) for cell in cells), load if can_work else "-")
        print()
        Console(markup=False, highlight=False, width=200).print(table)
    _show_self_scaling(status)
    if status["bottleneck"]:
        print(f"\nBottleneck: {status['bottleneck']}")


def _show_self_scaling(status: Reply) -> None:
    # A driver of an earlier release sends none of these keys.
    least, most = status.get("min_samplers"), status.get("max_samplers")
    if most and most != least:
        print(f"\nThe samplers scale by themselves, from {least} to {most}.")
        if status["last_scaling"]:
            print(status["last_scaling"])

"""Run folders that are written by hand, for what a tiny real run cannot show: odd texts, and great lengths."""

import json
import os
import random

import msgpack
from typer.testing import CliRunner

from paceline.cli import app

MARKUP = '</script><script>window.ran = 1</script><!-- <img src="data:," onerror="window.ran = 2"> &amp; #a=b&c=%41'
METRICS = "reward/mean rewards/math rewards/<b>judge tokens/per_episode entropy kl policy_gap grad_norm cut_off"
METRICS += " time/sample time/score time/learn time/sync"


def episode(ticket=0, **changes):
    usual = {"ticket": ticket, "prompt": f"question {ticket}", "text": "an answer", "tokens": [1, 2], "finish": "stop"}
    return usual | {"reward": 1, "rewards": {"math": 1, "<b>judge": None}, "advantage": 0.5} | changes


def write_episodes(folder, name, episodes):
    (folder / f"{name}.msgpack").write_bytes(msgpack.packb(episodes))


def write_run(folder, steps, text="an answer", groups=2, metrics=(), settings=None):
    """Writes a run of format 1 with random metrics. All steps share one file, in which a group has four answers."""
    draw = random.Random(0)
    for kind in ("episodes", "eval"):
        (folder / kind).mkdir(parents=True)
    with (folder / "metrics.jsonl").open("w") as file:
        for step in range(steps + 1):
            row = {f"eval/{name}": draw.random() for name in ("reward", "accuracy", "accuracy_low", "accuracy_high")}
            if step:
                row |= {name: draw.random() for name in (*METRICS.split(), *metrics)}
                row |= {"time/step": 4, "reward/zero_variance": 1, "reward/timeouts": 0}
            print(json.dumps({"step": step} | row), file=file)
    write_episodes(folder, "episodes/1", [episode(index // 4, text=text) for index in range(4 * groups)])
    for step in range(2, steps + 1):
        os.link(folder / "episodes/1.msgpack", folder / f"episodes/{step}.msgpack")
    for step in (0, steps):
        write_episodes(folder, f"eval/{step}", [episode(index, text=text, advantage=None) for index in range(groups)])
    settings = {"model.name": "a model"} | (settings or {})
    (folder / "run.json").write_text(json.dumps({"format": 1, "steps": steps, "settings": settings}))
    return folder


def report(*arguments):
    """Runs `paceline report`, and returns the file's path."""
    result = CliRunner().invoke(app, ["report", *map(str, arguments)])
    assert result.exit_code == 0, result.output
    return result.stdout.strip()

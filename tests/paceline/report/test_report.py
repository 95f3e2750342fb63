import json
import os
import random
import shutil

import msgpack
import pytest
from typer.testing import CliRunner

from paceline.cli import app

HOSTILE = '</script><script>window.hacked = 1</script><!-- <img src="http://localhost:1/x" onerror="window.hacked = 2">'
NAMES = "reward/mean rewards/math rewards/<b>judge tokens/per_episode entropy kl policy_gap grad_norm cut_off"
NAMES += " time/sample time/score time/learn time/sync"


def write_run(folder, steps, text=lambda step, index: f"answer {index} of step {step}", groups=2):
    """Steps that the report will not show share one file."""
    draw, rows = random.Random(0), []

    def episodes(step, size):
        return msgpack.packb(
            [
                {
                    "ticket": i // size,
                    "prompt": f"question {i // size}",
                    "text": text(step, i),
                    "tokens": [1, 2],
                    "finish": "length" if i == 1 else "stop",
                }
                | {
                    "reward": (i + step) % 2,
                    "rewards": {"math": 1, "<b>judge": None},
                    "advantage": i % 2 - 0.5 if size > 1 else None,
                }
                for i in range(groups * size)
            ]
        )

    for kind in ("episodes", "eval"):
        (folder / kind).mkdir(parents=True)
    for step in range(steps + 1):
        row = {name: draw.random() for name in NAMES.split()} | {
            "time/step": 4,
            "reward/zero_variance": 1,
            "reward/timeouts": 0,
        }
        rows.append(
            {"step": step}
            | (row if step else {})
            | {f"eval/{name}": draw.random() for name in ("reward", "accuracy", "accuracy_low", "accuracy_high")}
        )
        if step > 3:
            os.link(folder / "episodes" / "3.msgpack", folder / "episodes" / f"{step}.msgpack")
        elif step:
            (folder / "episodes" / f"{step}.msgpack").write_bytes(episodes(step, 4))
    for step in (0, steps):
        (folder / "eval" / f"{step}.msgpack").write_bytes(episodes(step, 1))
    (folder / "metrics.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (folder / "run.json").write_text(json.dumps({"format": 1, "steps": steps, "settings": {"model.name": HOSTILE}}))
    return folder


def report(*folders):
    result = CliRunner().invoke(app, ["report", *map(str, folders)])
    assert result.exit_code == 0, result.output
    return result.stdout.strip()


@pytest.mark.parametrize("runs", [1, 3])
def test_ten_thousand_steps_of_long_answers_stay_under_ten_megabytes(tmp_path, runs):
    folders = [write_run(tmp_path / str(n), 10_000, lambda *_: "<\x01😀" * 3000, groups=40) for n in range(runs)]
    assert 7e6 < os.path.getsize(report(*folders)) < 1e7


def test_the_output_may_be_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert report(write_run(tmp_path / "a", 1), "--output", ".") == "report.html"
    assert (tmp_path / "report.html").exists()


@pytest.fixture
def open_page():
    from playwright.sync_api import sync_playwright

    program = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    assert program, "Put chromium or google-chrome on PATH."
    with sync_playwright() as playwright:
        page, complaints = playwright.chromium.launch(executable_path=program).new_page(), []
        page.on("console", lambda message: complaints.append(message.text))
        page.on("pageerror", complaints.append)
        page.on("request", lambda request: request.is_navigation_request() or complaints.append(request.url))
        yield lambda file: (page.goto(f"file://{file}"), page)[1]
        assert complaints == [] and page.evaluate("window.hacked") is None


@pytest.mark.browser
def test_plots_render_the_browser_filters_and_text_stays_text(tmp_path, open_page):
    page = open_page(
        report(write_run(tmp_path / "<i>run", 3, lambda step, i: HOSTILE if i == 0 else f"answer {i} of step {step}"))
    )
    assert page.locator("figure").count() == page.locator("figure:has(.js-line, .bars .point)").count() == 11
    assert "<b>judge" in page.locator(".legendtext").all_text_contents()
    assert page.locator("h1").inner_text() == f"<i>run {HOSTILE}"
    assert "no group had any reward variance" in page.get_by_role("alert").first.inner_text()

    def shown():
        return page.locator(".answer pre").all_text_contents()

    assert len(shown()) == 8 and shown()[:2] == [HOSTILE, "answer 1 of step 3"]
    page.select_option("#step", "2")
    page.select_option("#filter", "Cut off")
    assert shown() == ["answer 1 of step 2"]
    assert "advantage 0.5" in page.locator(".facts").inner_text()
    page.select_option("#filter", "Pushed up, or improved")
    page.fill("#search", "QUESTION 1")
    assert shown() == ["answer 5 of step 2", "answer 7 of step 2"]
    page.select_option("#step", "held-out")
    assert shown() == []
    page.select_option("#filter", "Pushed down, or worse")
    assert shown() == ["answer 1 of step 0", "answer 1 of step 3"]

    page.set_viewport_size({"width": 360, "height": 700})
    page.wait_for_timeout(500)
    assert page.evaluate("document.documentElement.scrollWidth") == 360


@pytest.mark.browser
def test_runs_are_compared(tmp_path, open_page):
    page = open_page(report(write_run(tmp_path / "a", 3), write_run(tmp_path / "b", 2)))
    assert page.locator("figure").first.locator(".legendtext").all_text_contents() == ["a", "b"]
    page.select_option("#run", label="b")
    assert page.locator(".answer pre").first.inner_text() == "answer 0 of step 2"


@pytest.mark.browser
def test_of_a_large_group_the_answers_that_stand_out_are_shown(tmp_path, open_page):
    file = write_run(tmp_path, 1) / "episodes" / "1.msgpack"
    usual = msgpack.unpackb(file.read_bytes())[0]
    file.write_bytes(msgpack.packb([usual] * 39 + [usual | {"text": "the one", "advantage": 6}]))
    page = open_page(report(tmp_path))
    assert page.locator(".answer pre").all_text_contents() == [usual["text"]] * 15 + ["the one"]
    assert "Of 40 answers, the 16 with" in page.locator(".group").inner_text()


@pytest.mark.browser
def test_a_conversation_is_shown_with_its_calls_and_they_stay_text(tmp_path, open_page):
    file = write_run(tmp_path, 1) / "episodes" / "1.msgpack"
    usual = msgpack.unpackb(file.read_bytes())[0]
    call = {"type": "function", "function": {"name": "python", "arguments": {"code": "a = 6\na * 7"}}}
    messages = [
        {"role": "assistant", "content": "", "reasoning_content": "Hm.", "tool_calls": [call]},
        {"role": "tool", "name": "python", "content": HOSTILE},
        {"role": "assistant", "content": "42"},
    ]
    talk = usual | {"messages": messages, "mask": [1, 0], "finish": "turns"}
    fault = usual | {"finish": "fault", "fault": "reset failed: it is down.", "reward": None}
    file.write_bytes(msgpack.packb([talk, fault]))
    page = open_page(report(tmp_path))
    assert page.locator(".speaker").all_text_contents() == ["thought", "call python", "python", "model"]
    assert page.locator(".answer pre").all_text_contents() == [
        "Hm.",
        "code: a = 6\na * 7",
        HOSTILE,
        "42",
        fault["fault"],
    ]
    assert "1 tokens, out of turns" in page.locator(".answer .facts").first.inner_text()
    page.fill("#search", "a * 7")
    assert page.locator(".answer").count() == 1

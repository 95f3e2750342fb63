"""The page in Chromium, with texts and run folders that a tiny real run does not give."""

import tarfile
from pathlib import Path

import pytest

from paceline.runs.stored import FORMAT
from tests.paceline.report.folders import MARKUP, episode, report, write_episodes, write_run

pytestmark = pytest.mark.browser


def texts(page, selector=".answer .text"):
    return page.locator(selector).all_text_contents()


def test_text_stays_text_in_the_summary_the_plots_the_highlights_and_the_address(tmp_path, open_page):
    run = write_run(tmp_path / "<i>run", 1, settings={"model.name": MARKUP, "data.system_prompt": MARKUP})
    odd = episode(text=f"a {MARKUP} z", question=MARKUP, answer=MARKUP, source=MARKUP, reward=float("nan"))
    write_episodes(run, "episodes/1", [odd, episode(1, source="plain")])
    page = open_page(report(run))
    assert page.inner_text("h1") == "<i>run"
    for selector in ".inputs dd", "#settings td", ".question", ".gold pre", ".source", "#source option":
        assert MARKUP in texts(page, selector)
    assert "<b>judge" in texts(page, ".legend button")
    page.locator("figure:not([inert])", has_text="Each reward function").locator(".plot").hover()
    assert "<b>judge" in page.locator(".hoverlayer .legend").text_content()

    page.fill("#search", MARKUP.upper())
    page.select_option("#source", MARKUP)
    page.reload()
    assert (page.input_value("#search"), page.input_value("#source")) == (MARKUP.upper(), MARKUP)
    assert (texts(page, "mark"), texts(page)) == ([MARKUP], [odd["text"]])
    page.fill("#search", "(.*[\\")
    assert texts(page) == []
    page.evaluate("location.hash = 'run=9&step=-1&filter=constructor&sort=__proto__&source=%E0%A4%A'")
    page.wait_for_selector(".answer")
    assert texts(page) == [odd["text"], "an answer"]


def test_conversations_show_their_calls_and_a_large_group_its_strongest_answers(tmp_path, open_page):
    call = {"type": "function", "function": {"name": "python", "arguments": {"code": "a = 6\na * 7"}}}
    messages = [
        {"role": "assistant", "content": "", "reasoning_content": "Hm.", "tool_calls": [call]},
        {"role": "tool", "name": "python", "content": MARKUP},
        {"role": "assistant", "content": "42"},
    ]
    talk = episode(messages=messages, mask=[1, 0], finish="turns")
    fault = episode(finish="fault", fault="reset failed: it is down.", reward=None)
    large = [episode(1)] * 39 + [episode(1, text="the one", advantage=6)]
    write_episodes(write_run(tmp_path, 1), "episodes/1", [talk, fault, *large])
    page = open_page(report(tmp_path))
    assert texts(page, ".speaker") == ["thought", "call python", "python", "model"]
    assert texts(page) == ["Hm.", "code: a = 6\na * 7", MARKUP, "42", fault["fault"], *["an answer"] * 15, "the one"]
    assert "1 token, out of turns" in texts(page, ".facts")[0]
    assert "18 of this step's 42 answers" in page.inner_text("#count")
    page.select_option("#filter", "unscored")
    assert texts(page) == [fault["fault"]]
    page.select_option("#filter", "cut off")
    page.fill("#search", "a * 7")
    assert (page.locator(".answer").count(), texts(page, ".part.call mark")) == (1, ["a * 7"])


@pytest.mark.parametrize("version", range(1, FORMAT + 1))
def test_a_stored_run_of_each_format_gets_a_report(tmp_path, open_page, version):
    with tarfile.open(Path(__file__).parents[2] / f"released/format-{version}.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    page = open_page(report(tmp_path / "task/run"))
    assert texts(page, ".inputs dd").count("task/rows.jsonl") == 2
    page.locator("figure[inert]").first.wait_for(state="detached")
    assert page.locator("figure").count() == page.locator("figure:has(.js-line, .bars .point)").count() > 5
    assert page.locator(".answer").count() == 8
    page.click("#to-held-out")
    assert page.locator(".group").count() == 6

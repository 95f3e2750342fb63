"""What a reader does with the report, in Chromium, on two real runs with two rewards. One of them has lag."""

import json
import re
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import pytest

from paceline.commands.report import write_report
from tests.paceline.report.folders import report
from tests.runs import episodes, metrics

pytestmark = pytest.mark.browser

REWARDS = '''
import time, zlib
from pathlib import Path

BEFORE_AND_AFTER = {"fixed": (0, 1), "broken": (1, 0), "still wrong": (0, 0), "still right": (1, 1)}

def correct(completions, fate, trainer_state):
    """Four in five training answers are right until step 100, and then one in twenty. A held-out row has its fate."""
    step = trainer_state.global_step + 1
    while step > 5 and Path(__file__).with_name("paused").exists():
        time.sleep(0.02)
    percent = 80 if step < 100 else 5
    return [
        BEFORE_AND_AFTER[own][step > 1] if own != "train" else int(zlib.crc32(text.encode()) % 100 < percent)
        for text, own in zip(completions, fate)
    ]

def style(completions, fate, trainer_state):
    """On held-out rows this gains more than `correct` can lose, so even a broken answer's reward rises."""
    return [
        sum(map(str.isdigit, text)) / 50 if own == "train" else 2.0 * (trainer_state.global_step > 0)
        for text, own in zip(completions, fate)
    ]
'''
FATES = ["fixed"] * 4 + ["broken"] * 2 + ["still wrong"] * 3 + ["still right"]
NAME = "tiny-llama-on-the-toy-task-with-two-rewards-{}-seed0"
PHONE = {"viewport": {"width": 360, "height": 700}, "has_touch": True, "is_mobile": True}


@dataclass
class Runs:
    long: Path
    """It has 200 steps with a lag of 1, and its reward collapses at step 100."""
    wide: Path
    """It has 8 steps of 32 prompts, without lag. It has two named sources, and two held-out sets."""
    in_mid_run: str
    """The report that `long` had while it waited at step 6."""


@pytest.fixture(scope="module")
def runs(ray_head, tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("reported")
    (folder / "rewards.py").write_text(REWARDS)
    for name, fates in ("train", ["train"] * 40), ("test", FATES), ("hard", ["broken"] * 3):
        rows = ({"question": f"quiz {name} {n}", "answer": f"gold {n}", "fate": fate} for n, fate in enumerate(fates))
        (folder / f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    long, wide = folder / NAME.format("lagged"), folder / NAME.format("wide")
    task = [
        f"model.name={tiny()}",
        f"rewards.functions={folder / 'rewards.py'}:correct,{folder / 'rewards.py'}:style",
        f"output_dir={folder}",
        *"rewards.correctness=correct rewards.timeout_s=600 cluster.accelerator=cpu checkpoint.every=0".split(),
        # With the same sizes, the second run finds all its programs compiled.
        *"rollout.max_new_tokens=8 rollout.concurrent_episodes=16 rl.group_size=4".split(),
    ]

    unnamed = [f"data.train={folder}/train.jsonl", f"data.eval={folder}/test.jsonl"]
    named = [f"data.train.{source}={folder}/train.jsonl" for source in ("one", "two")]
    named += [f"data.eval.{source}={folder}/{source}.jsonl" for source in ("test", "hard")]

    def report_in_mid_run():
        try:
            while not (long / "episodes/4.msgpack").exists() and (folder / "paused").exists():
                time.sleep(0.05)
            return write_report([str(long)], str(folder / "mid-run.html"))
        finally:
            (folder / "paused").unlink(missing_ok=True)

    (folder / "paused").touch()
    with ThreadPoolExecutor() as pool:
        in_mid_run = pool.submit(report_in_mid_run)
        try:
            lagged = "steps=200 rl.max_lag=1 cluster.placement=split rl.prompts_per_step=4"
            ray_head.train(*task, *unnamed, f"run_name={long.name}", *lagged.split())
        finally:
            (folder / "paused").unlink(missing_ok=True)
    ray_head.train(
        *task, *named, f"run_name={wide.name}", "steps=8", "rl.prompts_per_step=32", "cluster.placement=fused"
    )
    return Runs(long, wide, in_mid_run.result())


def texts(page, selector=".answer .text"):
    return page.locator(selector).all_text_contents()


def answers_of(run, step):
    return [episode["text"] for episode in episodes(run, f"episodes/{step}")]


def kept_steps(page):
    values = page.locator("#step option").evaluate_all("options => options.map((option) => option.value)")
    return [int(value) for value in values if value.isdigit()]


def wait_for_step(page, step):
    page.locator(f'#step option[value="{step}"]:checked').wait_for(state="attached")


def plot(page, title):
    """Returns the figure with this title, once it is drawn."""
    figure = page.locator(f'figure:not([inert]):has(h3:text-is("{title}"))')
    figure.wait_for()
    return figure


def position_of(page, step):
    """Scrolls to the reward plot, and returns a point above a step. The axis's own labels give the scale."""
    figure = plot(page, "Reward")
    figure.evaluate("figure => figure.scrollIntoView({block: 'center'})")
    boxes = {
        label: figure.locator(".xtick text").get_by_text(label, exact=True).bounding_box() for label in ("50", "150")
    }
    at_50, at_150 = (box["x"] + box["width"] / 2 for box in boxes.values())
    return at_50 + (step - 50) * (at_150 - at_50) / 100, boxes["50"]["y"] - 60


def test_the_summary_names_the_data_and_gives_the_accuracy_with_its_intervals(runs, open_page):
    page = open_page(runs.long / "report.html")
    inputs = dict(zip(texts(page, ".inputs dt"), texts(page, ".inputs dd"), strict=True))
    assert inputs["Training data"].endswith("/train.jsonl") and inputs["Held-out data"].endswith("/test.jsonl")
    # These are Wilson's intervals for 3 of 10 and for 5 of 10.
    assert texts(page, ".results div:first-child > *") == [
        "Held-out accuracy",
        "0.30 → 0.50",
        "Before training: 0.30 (95% interval 0.11 to 0.60)",
        "After step 200: 0.50 (95% interval 0.24 to 0.76)",
        "On 10 prompts",
    ]


def test_in_mid_run_the_accuracy_is_not_passed_off_as_current(runs, open_page):
    page = open_page(runs.in_mid_run)
    assert texts(page, ".value")[0] == "0.30 before training; not measured since"
    assert re.search(r"\b[345] of 200", page.inner_text(".results"))
    page.click("#to-held-out")
    assert texts(page, "#filter option") == ["All (10)", "Right (3)", "Wrong (7)"]


def test_a_click_on_the_reward_plot_shows_that_step_at_an_address_that_survives_reload_and_back(runs, open_page):
    page = open_page(runs.long / "report.html")

    def assert_shows(step):
        wait_for_step(page, step)
        assert texts(page) == answers_of(runs.long, step)

    page.mouse.click(*position_of(page, 40))
    assert_shows(40)
    # A step is narrower than two pixels.
    assert re.search(r"#step=(39|40|41)$", page.url)
    assert 0 <= page.locator("#answers").bounding_box()["y"] < 100

    page.mouse.click(*position_of(page, 170))
    assert_shows(168)
    assert re.fullmatch(
        r"Step 1\d\d is not in this report. Step 168 is the nearest.*", page.inner_text("#substitution")
    )
    page.select_option("#step", "8")
    page.reload()
    assert_shows(8)
    page.goto("about:blank")
    for step in 8, 168, 40, 200:
        page.go_back()
        assert_shows(step)
    page.go_forward()
    assert_shows(40)


def test_the_steps_of_a_collapse_are_kept_and_what_is_left_out_is_counted(runs, open_page, tmp_path, monkeypatch):
    page = open_page(runs.long / "report.html", "#step=100")
    kept = kept_steps(page)
    assert {1, 99, 100, 200} <= set(kept) and len(kept) < 50
    assert re.fullmatch(r"Step 100 · mean \S+ · reward fell", texts(page, "#step option:checked")[0])
    assert f"keeps {len(kept)} of the run's 200 steps, and 16 of this step's 16 answers" in page.inner_text("#count")
    assert texts(page) == answers_of(runs.long, 100)
    page.get_by_label("The kept step before").press("Enter")
    assert texts(page) == answers_of(runs.long, 99)

    # The tiny model's answers are too short to fill a report of the usual size.
    monkeypatch.setattr("paceline.report.page.TRAINING_EPISODE_BYTES", 100_000)
    page = open_page(report(runs.wide, "--output", tmp_path))
    prompts = page.locator(".group").count()
    assert 0 < prompts < 32
    assert page.inner_text("#count") == (
        f"The report keeps 8 of the run's 8 steps, and {4 * prompts} of this step's 128 answers, to {prompts} of its "
        "32 prompts. The rest are in episodes/8.msgpack."
    )


def test_held_out_questions_have_their_gold_answers_and_are_filtered_by_correctness(runs, open_page):
    page = open_page(runs.long / "report.html")
    page.click("#to-held-out")
    assert texts(page, "#filter option") == [
        "All (10)",
        "Fixed (4)",
        "Broken (2)",
        "Still wrong (3)",
        "Still right (1)",
    ]
    verdicts = {"fixed": ["wrong", "right"], "broken": ["right", "wrong"], "still wrong": ["wrong", "wrong"]}
    for fate, pair in verdicts.items():
        page.select_option("#filter", fate)
        rows = [n for n, own in enumerate(FATES) if own == fate]
        assert texts(page, ".question") == [f"quiz test {n}" for n in rows]
        assert texts(page, ".gold pre") == [f"gold {n}" for n in rows]
        classes = page.locator(".answer").evaluate_all("cards => cards.map((card) => card.classList[1])")
        assert classes == [badge.split()[1] for badge in texts(page, ".answer .badge")] == pair * len(rows)
    # The second reward has raised these answers' sum, and they are wrong all the same.
    assert texts(page, ".answer .reward")[:2] == ["reward 0", "reward 2"]


def test_each_held_out_set_and_each_source_is_shown_apart(runs, open_page):
    page = open_page(runs.wide / "report.html", "#step=held-out&source=hard")
    assert list(zip(texts(page, ".results dt"), texts(page, ".value"), strict=True))[:3] == [
        ("Held-out accuracy, hard", "1.00 → 0.00"),
        ("Held-out accuracy, test", "0.30 → 0.50"),
        ("Held-out accuracy, all 2 sets together", "0.46 → 0.38"),
    ]
    assert texts(page, "#filter option")[:3] == ["All (3)", "Fixed (0)", "Broken (3)"]
    assert texts(page, ".question") == [f"quiz hard {n}" for n in range(3)]
    assert texts(plot(page, "Held-out accuracy, with its 95% interval"), ".legend button") == ["hard", "test"]
    assert texts(plot(page, "Reward of each source"), ".legend button") == ["one", "two"]


def test_search_and_sorting_cover_the_answers_of_all_kept_steps(runs, open_page):
    page = open_page(runs.long / "report.html")
    kept = [(step, episode) for step in kept_steps(page) for episode in episodes(runs.long, f"episodes/{step}")]

    def show_all():
        while page.locator(".more").count():
            page.click(".more")

    # Every question has this letter, and only some answers do.
    page.fill("#search", "q")
    show_all()
    found = [(step, episode["text"]) for step, episode in kept if "q" in episode["text"].lower()]
    assert texts(page) == [text for _, text in found] and 0 < len(found) < len(kept) / 2
    assert texts(page, "mark") == [letter for _, text in found for letter in text if letter in "qQ"]
    steps = [step for step, _ in found]
    assert texts(page, "#by-step button") == [f"Step {step}: {steps.count(step)} of 16" for step in sorted(set(steps))]
    page.select_option("#within", "questions")
    assert page.inner_text("#count").startswith(f"Found: {len(kept)} answers.")

    page.go_back()
    page.go_back()
    for sort, sign in ("highest reward", -1), ("lowest reward", 1):
        page.select_option("#sort", sort)
        first = sorted(kept, key=lambda pair: sign * round(pair[1]["reward"], 6))[:40]
        assert texts(page) == [episode["text"] for _, episode in first]
        assert texts(page, ".group .link") == [f"Step {step}" for step, _ in first]


def test_a_comparison_lists_the_settings_that_differ_and_keeps_the_step_across_runs(runs, open_page):
    page = open_page(report(runs.long, runs.wide))
    labels = ["A: …lagged…", "B: …wide…"]
    assert plot(page, "Reward").locator(".legend button").all_text_contents() == texts(page, "#run option") == labels
    rows = [row.locator("th, td").all_text_contents() for row in page.locator("#settings tr").all()]
    assert [row[0] for row in rows[2:4]] == ["data.train", "data.eval"]
    assert rows[:2] + rows[4:] == [
        ["Setting", *labels],
        ["steps", "200", "8"],
        ["rl.prompts_per_step", "4", "32"],
        ["rl.max_lag", "1", "0"],
        ["cluster.placement", "split", "fused"],
    ]
    page.select_option("#step", "1")
    page.select_option("#run", label=labels[1])
    assert page.input_value("#step") == "1" and texts(page) == answers_of(runs.wide, 1)
    # The shorter run has no step 100, and the longer one is still at it afterwards.
    for run, step, shown in ("0", "100", "100"), ("1", None, "8"), ("0", None, "100"):
        page.select_option("#run", run)
        if step:
            page.select_option("#step", step)
        assert page.input_value("#step") == shown


def test_on_a_phone_a_swipe_on_a_plot_scrolls_the_page_and_a_tap_shows_the_step(runs, open_page):
    page = open_page(runs.long / "report.html", **PHONE)
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    x, y = position_of(page, 120)
    ticks, scrolled = plot(page, "Reward").locator(".xtick, .ytick").all_text_contents(), page.evaluate("scrollY")
    touchscreen = page.context.new_cdp_session(page)
    for index, kind in enumerate(["touchStart", *["touchMove"] * 10]):
        finger = {"x": x + 2 * index, "y": y - 10 * index}
        touchscreen.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": [finger]})
    # A finger that rests before it is lifted does not fling the page on.
    page.wait_for_timeout(200)
    touchscreen.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})
    assert page.evaluate("scrollY") > scrolled + 50
    assert plot(page, "Reward").locator(".xtick, .ytick").all_text_contents() == ticks and "#" not in page.url

    page.touchscreen.tap(*position_of(page, 40))
    wait_for_step(page, 40)


def test_colours_have_legends_the_time_plot_has_evaluation_and_overlap_and_the_question_comes_first(runs, open_page):
    page = open_page(runs.long / "report.html", color_scheme="dark")
    assert texts(page, "#colours .badge") == ["✓ right", "✗ wrong", "▲ pushed up", "▼ pushed down"]
    page.select_option("#step", "8")
    recorded = episodes(runs.long, "episodes/8")
    expected = [
        ["✓ right" if one["rewards"]["correct"] else "✗ wrong"]
        + ["▲ pushed up"] * (one["advantage"] > 0)
        + ["▼ pushed down"] * (one["advantage"] < 0)
        for one in recorded
    ]
    assert [card.locator(".badge").all_text_contents() for card in page.locator(".answer").all()] == expected

    group = page.locator(".group").first
    assert (
        re.fullmatch(r"quiz train \d+", group.locator("pre").first.inner_text()) and "<end>" not in group.inner_text()
    )
    group.locator("summary").press("Enter")
    assert group.locator(".prompt").inner_text() == recorded[0]["prompt"]

    times, rows = plot(page, "Where the seconds went"), metrics(runs.long)
    evaluating = sum(row.get("time/eval", 0) for row in rows)
    share = evaluating / (evaluating + sum(row.get("time/step", 0) for row in rows))
    legend = times.locator(".legend button").all_text_contents()
    assert f"evaluation ({share:.0%})" in legend and legend[-1].startswith("overlap")
    overlap = sum(max(0, row["time/samplers_busy"] - row["time/sample"]) for row in rows[1:])
    assert f"overlap was {overlap:.1f} s" in times.inner_text() and overlap > 0
    assert times.locator(".js-line").count() == 1
    times.get_by_role("button", name="overlap").press("Space")
    times.locator(".js-line").wait_for(state="detached")
    assert "overlap" not in plot(open_page(runs.wide / "report.html"), "Where the seconds went").inner_text()

"""The examples with tools and environments. The game is TextArena's own, and the server is OpenEnv's."""

import importlib.util
import socket
import threading
from contextlib import chdir, contextmanager
from itertools import permutations

import pytest

from paceline import load_config
from paceline.driver.inputs import load_inputs
from tests.agents import NUMBERS, fitted_model
from tests.runs import ROOT, episodes

EXAMPLES = ROOT / "examples"


def imported(path):
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def train_two_steps(ray_head, example, model, folder, *changes, **variables):
    """Runs the example's recipe on a tiny model, and returns the episodes of both steps."""
    small = "steps=2", "rl.prompts_per_step=2", "rl.group_size=4", "cluster.accelerator=cpu", "cluster.placement=fused"
    with chdir(EXAMPLES / example):
        result = ray_head.train(
            "recipe.yaml", f"model.name={model}", f"output_dir={folder}", *small, *changes, **variables
        )
    assert [(row["step"], row["env/faults"]) for row in result.metrics] == [(1, 0), (2, 0)]
    assert any(row["grad_norm"] > 0 for row in result.metrics)
    return [episode for step in (1, 2) for episode in episodes(result.folder, f"episodes/{step}")]


@pytest.fixture(scope="module")
def calculate():
    return imported(EXAMPLES / "calculator" / "calculator.py").calculate


def test_the_calculator_is_exact(calculate):
    expressions = " (12 + 30) * 7", "0.1 + 0.2", "-7 / 2", "99999999999 * 99999999999 - 1"
    assert list(map(calculate, expressions)) == ["294", "0.3", "-3.5", "9999999999800000000000"]


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("len('a')", "only numbers"),
        ("2 ** 3", "only numbers"),
        ("'a' * 3", "only numbers"),
        ("1 / (2 - 2)", "divides by zero"),
        ("1 + " * 60 + "1", "more than 200"),
    ],
)
def test_the_calculator_does_only_arithmetic(calculate, expression, message):
    with pytest.raises(ValueError, match=message):
        calculate(expression)


def test_the_calculators_recipe_offers_it_to_the_model(tool_caller):
    with chdir(EXAMPLES / "calculator"):
        inputs = load_inputs(load_config("recipe.yaml", f"model.name={tool_caller}", "cluster.accelerator=cpu"))
    assert (len(inputs.train), len(inputs.held_out)) == (18, 6)
    assert '"name": "calculate"' in inputs.train[0].text


def played(game, seed, guesses):
    """Returns the conversation of a player who makes these guesses, and then repeats the last until the game ends."""
    messages, text, is_over = [], game.reset(seed), False
    guesses = list(guesses)
    while not is_over:
        guess = f"[{guesses.pop(0) if len(guesses) > 1 else guesses[0]}]"
        messages += [{"role": "user", "content": text}, {"role": "assistant", "content": guess}]
        text, _, is_over = game.step(guess)
    return messages


def test_a_textarena_game_trains(ray_head, tmp_path):
    game = imported(EXAMPLES / "text_game" / "game.py").Game()
    games = [played(game, seed, guesses) for seed, guesses in enumerate(permutations((5, 10, 15), 2))]
    model = fitted_model(tmp_path / "model", games)
    recorded = train_two_steps(ray_head, "text_game", model, tmp_path, "data.max_prompt_tokens=48")
    replies = {message["content"] for episode in recorded for message in episode["messages"][1::2]}
    assert replies & {"The target number is higher.", "The target number is lower."}
    assert all("You are playing Guess The Number" in episode["prompt"] for episode in recorded)
    # The game pays for a last guess by how near it is.
    assert any(0 < episode["rewards"]["Game"] < 1 for episode in recorded)


@contextmanager
def serving(app):
    """Serves the app on a free port of the loopback interface, and gives its address."""
    import uvicorn

    server = uvicorn.Server(uvicorn.Config(app, log_level="error", timeout_graceful_shutdown=1))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join()


def test_an_openenv_server_trains(ray_head, tool_caller, tmp_path, monkeypatch):
    server = imported(EXAMPLES / "openenv" / "server.py")
    # The tiny model can write no other numbers.
    server.NUMBERS = tuple(NUMBERS.values())
    with serving(server.app) as url:
        monkeypatch.setenv("DIRECTORY_URL", url)
        changes = "data.max_prompt_tokens=48", "rollout.max_new_tokens=48"
        recorded = train_two_steps(ray_head, "openenv", tool_caller, tmp_path, *changes, DIRECTORY_URL=url)
    messages = [message for episode in recorded for message in episode["messages"]]
    assert {message["content"] for message in messages if message["role"] == "tool"} & {"3", "7"}
    assert {episode["rewards"]["graded"] for episode in recorded} == {0, 1}

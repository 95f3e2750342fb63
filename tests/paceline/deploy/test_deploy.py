"""`paceline manifests` from a user's folder: which files travel, and what is caught before the queue."""

import subprocess
import tarfile
from pathlib import Path
from unittest import mock

import pytest
from typer.testing import CliRunner

from paceline import load_config
from paceline.cli import app
from policy.base.errors import PacelineError
from tests.manifests import groups, mount_files, objects
from tests.runs import BIN, free_port, toy_task
from tests.storage import upload


@pytest.fixture
def command(tiny, tmp_path, monkeypatch):
    """The model and the output lie on a volume that this machine has too."""
    toy_task(tmp_path / "user", tiny())
    monkeypatch.chdir(tmp_path / "user")
    volume = tiny().parent
    arguments = [f"model.name={tiny()}", "data.train=rows.jsonl", "rewards.functions=own.py:score"]
    arguments += [f"output_dir={volume}/runs", "cluster.accelerator=v6e", "cluster.topology=2x2"]
    return ["manifests", *arguments, "--image", "image", "--volume", f"claim:{volume}"]


def run(command, reward, *more):
    with open("own.py", "w") as file:
        file.write(reward)
    return CliRunner().invoke(app, [*command, *more])


FINE = "def score(completions):\n    return [0] * len(completions)"


def test_rewards_their_modules_and_small_data_travel(command, tmp_path):
    user, shared = tmp_path / "user", tmp_path / "shared code"
    (user / "kit").mkdir()
    shared.mkdir()
    (user / "kit" / "__init__.py").write_text("from . import parts")
    (user / "kit" / "parts.py").write_text("import rewards")
    (user / "words.txt").write_text("7")
    (user / "unused.py").touch()
    (user / "needs.txt").write_bytes(b"\xef\xbb\xbfhttpx >= 0.28  # the judge\r\n\r\n")
    (shared / "other.py").write_text("def other(completions):\n    return [None] * len(completions)")
    (user / "own.py").write_text(
        "print('on import')\n"
        "def score(completions, question):\n"
        "    import kit\n"
        "    print('in a call')\n"
        "    return [int(open('words.txt').read())] * len(completions)"
    )
    more = [f"rewards.functions=own.py:score,{shared}/other.py:other", "data.eval=r*.jsonl", "run_name=1e3"]
    more += ["--include", "words.txt", "--requirements", "needs.txt", "--secret", "keys", "--service-account", "rl"]
    result = subprocess.run([BIN / "paceline", *command, *more], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert set(result.stderr.splitlines()) == {
        "on import",
        "in a call",
        "warning: 6 of the 6 held-out prompts are also in data.train",
    }

    files, job = objects(result.stdout)
    pod = groups(job)["learner"][0]
    folder = mount_files(files, pod, tmp_path / "job") / "..data"
    assert {str(file.relative_to(folder)) for file in folder.rglob("*") if file.is_file()} == {
        *("run.py", "paceline-recipe.yaml", "paceline-requirements.txt", "rows.jsonl", "words.txt", "own.py"),
        *("kit/__init__.py", "kit/parts.py", "rewards.py", "external/shared code/other.py"),
    }
    config = load_config(str(folder / "paceline-recipe.yaml"))
    assert config.rewards.functions == ["own.py:score", "external/shared code/other.py:other"]
    assert (config.run_name, config.data.eval) == ("1e3", ["r*.jsonl"])
    assert (folder / "paceline-requirements.txt").read_text() == "httpx>=0.28\n"
    assert "paceline-requirements.txt" in pod["spec"]["initContainers"][0]["command"][-1]
    assert pod["spec"]["serviceAccountName"] == "rl"
    assert pod["spec"]["containers"][0]["envFrom"][0]["secretRef"]["name"] == "keys"


@pytest.mark.parametrize(
    ("reward", "more", "message"),
    [
        ("def score(completions):\n    return lenn(completions)", [], "NameError: name 'lenn' is not defined (own.py"),
        ("def score(completions):\n    return 1.0", [], "It must return a list"),
        ("def score(completions):\n    open('rewards.py')", [], "must be given with --include"),
        ("def score(completions, level): ...", [], "needs an argument 'level'"),
        ("def scoer(completions): ...", [], "own.py has no function score. Did you mean scoer?"),
        ("import absent_package", [], "No module named 'absent_package'"),
        ("def score(:", [], "SyntaxError"),
        (FINE, ["rewards.functions=onw.py:score"], "there is no file onw.py"),
        (FINE, ["data.train=rwos.jsonl"], "/user."),
        (FINE, ["rewards.functions=math"], "no column called answer"),
        (FINE, ["--include", "absent"], "--include absent: there is no such"),
        (FINE, ["--requirements", "own.py"], "line 1, is not a package"),
        (FINE, ["output_dir=gs://b-1/runs", "--volume", "other:/mnt/data"], "a folder of this machine"),
        (FINE + "\n# " + "x" * 260_000, [], "exceed 250 kB"),
        (FINE + "\n# " + "<" * 60_000, [], "exceed 250 kB"),
        (FINE + "\nKEY = 'from-the-environment'", [], "own.py seems to hold a secret"),
        (FINE + f"\nTOKEN = 'hf_{'a' * 34}'", [], "own.py seems to hold a secret"),
        (FINE + f"\nKEY = 'sk-proj-{'a' * 34}'", [], "own.py seems to hold a secret"),
        (FINE, ["--include", "prod.env"], "prod.env seems to hold a secret"),
        ("judge @ https://token@example.com/judge.whl", ["--requirements", "own.py"], "line 1, needs git, a file"),
        ("judge @ git+https://example.com/judge", ["--requirements", "own.py"], "line 1, needs git, a file"),
    ],
    ids=range(21),
)
def test_a_mistake_prints_one_message_and_no_yaml(command, reward, more, message, monkeypatch):
    open("prod.env", "w").close()
    monkeypatch.setenv("JUDGE_API_KEY", "from-the-environment")
    result = run(command, reward, *more)
    assert (result.exit_code, result.stdout) == (1, "")
    (line,) = result.stderr.splitlines()
    assert line.startswith("error: ") and message in line


@pytest.mark.parametrize(
    ("file", "reward", "more", "named"),
    [
        ("policy.py", FINE, ["rewards.functions=policy.py:score"], "policy.py"),
        ("learner.py", f"import learner\n{FINE}", [], "learner.py"),
        ("cluster/__init__.py", FINE, ["--include", "cluster"], "cluster/"),
    ],
    ids=["a reward's file", "an imported module", "an included package"],
)
def test_a_file_that_would_hide_one_of_pacelines_packages_is_refused(command, file, reward, more, named):
    Path(file).parent.mkdir(exist_ok=True)
    Path(file).write_text(FINE)
    result = run(command, reward, *more)
    assert (result.exit_code, result.stdout) == (1, "")
    (line,) = result.stderr.splitlines()
    assert line.startswith(f"error: {named} would be copied") and "would hide paceline's own package" in line


def test_such_a_name_is_fine_where_it_hides_nothing(command):
    for file in ("policy.py", "kit/learner.py", "rollout/notes.txt"):
        Path(file).parent.mkdir(exist_ok=True)
        Path(file).touch()
    result = run(command, FINE, "--include", "kit", "--include", "rollout")
    assert result.exit_code == 0, result.stderr


JUDGE = f"import socket\ndef score(completions):\n    socket.create_connection(('127.0.0.1', {free_port()}))"


@pytest.mark.parametrize(
    ("reward", "more", "warnings"),
    [
        (JUDGE, [], ["The reward score is unchecked. A trial call failed: ConnectionRefusedError"]),
        ("import absent_package", ["--requirements", "needs.txt"], ["A reward cannot be checked from here"]),
        (FINE, ["model.name=lab/private"], ["Whether the job fits is unchecked", "The model cannot be checked"]),
        ("def score(level):\n    return level['x']", ["data.train=lab/rows"], ["data.train cannot", "is unchecked"]),
        (FINE, ["--requirements", "old.txt"], ["line 1, excludes numpy 2."]),
    ],
    ids=range(5),
)
def test_what_is_out_of_reach_is_a_warning(command, reward, more, warnings, tmp_path):
    (tmp_path / "user" / "needs.txt").write_text("absent-package")
    (tmp_path / "user" / "old.txt").write_text("numpy<2")
    result = run(command, reward, *more)
    assert [one["kind"] for one in objects(result.stdout)] == ["ConfigMap", "RayJob"], result.stderr
    for line, warning in zip(result.stderr.splitlines(), warnings, strict=True):
        assert line.startswith("warning: ") and warning in line


def test_the_doctor_does_not_look_for_a_run_to_resume(command):
    with mock.patch("paceline.deploy.preflight.RunFolder", side_effect=PacelineError("Its settings differ.")):
        assert "Its settings differ." in run(command, FINE).stderr
        assert run(command, FINE, "--doctor").exit_code == 0


def test_a_branchs_checkpoint_is_checked_where_the_pods_will_read_it(command, tiny, tmp_path, bucket):
    with tarfile.open(Path(__file__).parents[2] / "released" / "format-2.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    here = tmp_path / "task" / "run"
    there = upload(here, f"{bucket}/parent")

    def branch(checkpoint):
        return run(command, FINE, f"model.name={there}/model", f"model.weights={checkpoint}")

    files, _ = objects(branch(f"{there}/checkpoints/2").stdout)
    assert f"{there}/checkpoints/2" in files["data"]["paceline-recipe.yaml"]
    assert "checkpoints/9 does not exist" in branch(f"{there}/checkpoints/9").stderr
    assert "which the pods cannot see" in branch(here / "checkpoints" / "2").stderr
    unseen = branch(tiny().parent / "only-on-the-claim" / "checkpoints" / "2")
    assert unseen.exit_code == 0 and "model.weights cannot be checked from here" in unseen.stderr


def test_a_folder_here_is_not_taken_for_the_volume(command, tiny):
    result = run(command, FINE, f"data.train={tiny().parent}/only-on-the-claim.jsonl")
    assert result.exit_code == 0 and "data.train cannot be checked from here" in result.stderr


def test_a_typo_is_caught_with_neither_model_nor_data_in_reach(command):
    away = "--volume", "claim:/mnt/absent", "output_dir=/mnt/absent/runs", "model.name=/mnt/absent/model"
    result = run(command, "def score(completions, answer):\n    return typo", *away, "data.train=/mnt/absent/rows")
    assert result.exit_code == 1 and "NameError" in result.stderr.splitlines()[-1]


def test_a_chat_template_travels_as_a_file_but_not_as_a_models_folder(command):
    Path("turns.jinja").write_text("{% for m in messages %}{{ m.content }}<end>{% endfor %}Reply:")
    result = run(command, FINE, "data.chat_template=turns.jinja")
    assert result.exit_code == 0 and "{% endfor %}Reply:" in result.stdout
    Path("instruct").mkdir()
    refused = run(command, FINE, "data.chat_template=instruct")
    assert "data.chat_template=instruct is a folder of this machine" in refused.output


GAME = """
import rules

class Game:
    def reset(self, **row):
        {in_reset}
        return rules.OPENING

    def step(self, text):
        return "over", 1.0, True, False, {{}}

def of_the_game(environments):
    return [float(isinstance(game, Game)) for game in environments]

def of_messages(completions):
    return [len(messages[0]["content"]) for messages in completions]
"""


def run_game(command, *more, in_reset="pass", rules="OPENING = 'Guess.'"):
    Path("rules.py").write_text(rules)
    Path("needs.txt").write_text("absent-package")
    return run(command, GAME.format(in_reset=in_reset), "env.factory=own.py:Game", *more)


def test_an_environment_travels_and_needs_neither_rows_nor_reward_functions(command):
    result = run_game(command, "data.train=[]", "rewards.functions=[]")
    assert result.exit_code == 0, result.output
    files = objects(result.stdout)[1]["data"]
    assert {"own.py", "rules.py"} < set(files) and "factory: own.py:Game" in files["paceline-recipe.yaml"]


@pytest.mark.parametrize(
    ("game", "warning"),
    [
        ({"in_reset": "import absent_package"}, "env.factory is unchecked"),
        ({"rules": "import absent_package"}, "The tools or the environment cannot be checked from here"),
    ],
)
def test_an_environment_may_need_packages_that_only_the_pods_have(command, game, warning):
    Path("judge.py").write_text(GAME.format(in_reset="pass").replace("import rules", ""))
    rewards = "rewards.functions=judge.py:of_the_game,judge.py:of_messages"
    result = run_game(command, rewards, "--requirements", "needs.txt", **game)
    assert result.exit_code == 0 and warning in result.stderr, result.output
    assert "of_the_game" not in result.stderr and "of_messages" not in result.stderr


def test_unit_tests_get_environment_pods_and_are_not_run_by_a_scorer(command):
    Path("code.jsonl").write_text('{"question": "Write f.", "tests": "assert f()"}\n')
    with mock.patch("paceline.deploy.preflight.Scorer") as scorer:
        result = run(command, FINE, "data.train=code.jsonl", "rewards.functions=unit_tests")
    assert result.exit_code == 0, result.output
    assert "environments" in groups(objects(result.stdout)[-1]) and not scorer.called


def test_named_sources_travel_and_each_is_tried_with_its_own_rewards(command, tmp_path):
    (tmp_path / "elsewhere.jsonl").write_text('{"prompt": "Say 7.", "level": 0}')
    command = [argument for argument in command if not argument.startswith("data.train=")]
    command += ["data.train.first=rows.jsonl", f"data.train.second={tmp_path}/elsewhere.jsonl", "data.weights.first=3"]
    command += ["rewards.functions=own.py:score,format", "rewards.sources.score=second"]
    files, job = objects(run(command, "def score(level):\n    return [1 + n for n in level]").stdout)
    folder = mount_files(files, groups(job)["learner"][0], tmp_path / "job") / "..data"
    data = load_config(str(folder / "paceline-recipe.yaml")).data
    assert data.train == {"first": ["rows.jsonl"], "second": [f"external/{tmp_path.name}/elsewhere.jsonl"]}
    assert data.weights == {"first": 3} and (folder / data.train["second"][0]).is_file()
    refused = run(command, "def score(level):\n    return [1 / n for n in level]")
    assert "first row of second: ZeroDivisionError" in f"{refused.stderr}{refused.exception}"

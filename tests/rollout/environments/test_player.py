"""Plays real environments in their real processes, against a sampler that says what a test has scripted."""

import asyncio
import json
import os
import sys
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path
from unittest import mock

import psutil
import pytest

from learner.advantages import advantages
from learner.examples import mini_batch
from learner.objective import Objective
from paceline.metrics.figures import episode_records, step_metrics
from policy.base.episodes import Episode, Prompt
from policy.base.errors import PacelineError
from rollout.config import EnvConfig, RewardsConfig, parse_reward
from rollout.data.columns import NO_PROMPT
from rollout.environments.dialect import Dialect
from rollout.environments.instance import Instance
from rollout.environments.kinds import EnvironmentCode
from rollout.environments.player import Player
from rollout.environments.rewards import names_given_here
from rollout.environments.setup import EnvironmentSetup
from rollout.rewards.functions import takes_environments
from rollout.rewards.scorer import Scorer
from rollout.setup import Order, Sampling, ScorerSetup
from tests.templates import template_chat, template_stops

WORLDS = Path(__file__).with_name("worlds.py")
CHAT = template_chat("qwen2_5")
TOKENIZER = CHAT.tokenizer
END = TOKENIZER.eos_token_id
SECRET = "sk-0123456789abcdef"
QUESTION = [{"role": "user", "content": "Go."}]


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def ids(text):
    return tuple(TOKENIZER.encode(text, add_special_tokens=False))


class Scripted:
    """Each script is the turns of one episode, as text or as ids. Every turn ends with the stop token, if it fits."""

    def __init__(self, *scripts):
        self.scripts, self.orders, self.forgotten = scripts, [], []

    async def take_turn(self, order):
        self.orders.append(order)
        turn = sum(earlier.turn.conversation == order.turn.conversation for earlier in self.orders) - 1
        said = self.scripts[order.seed[-1]][turn]
        tokens = (*(ids(said) if isinstance(said, str) else said), END)
        tokens = tokens[: order.sampling.max_new_tokens - len(order.turn.history)]
        await asyncio.sleep(0)
        return Episode(tokens, [-1.0] * len(tokens), turn, "stop" if tokens[-1] == END else "length")

    def forget(self, conversation):
        self.forgotten.append(conversation)


class Table:
    """One player for all tests, since starting its processes takes a second."""

    def __init__(self):
        env = EnvConfig(tools=[f"{WORLDS}:add", "python"], factory=f"{WORLDS}:WORLDS")
        self.functions = tuple(parse_reward(f"{WORLDS}:{name}") for name in ("needs_no_world", "knows_its_world"))
        rewards = RewardsConfig(functions=list(map(str, self.functions)), weights=[1, 0])
        code = EnvironmentCode(env.parsed_tools, env.parsed_factory, self.functions[1:])
        kinds = Instance(code).describe()
        dialect = Dialect(CHAT, "auto", template_stops("qwen2_5"), kinds["desk"].tools)
        tokenizer = TOKENIZER.backend_tokenizer.to_str()
        self.setup = EnvironmentSetup(env, rewards, None, code, kinds, dialect, tokenizer, 4000, 10, 8, 1, 64)
        self.runner = asyncio.Runner()
        self.player = Player(self.setup)
        elsewhere = tuple(names_given_here(self.setup))
        self.scorer = Scorer(
            ScorerSetup(rewards, tokenizer, 10, 999, functions=self.functions, given_by_environment=elsewhere)
        )

    def play(self, *scripts, world="desk", budget=1000, ticket=0, env=None, content=QUESTION, sources=None, **columns):
        self.sampler = Scripted(*scripts)
        rewards = self.setup.rewards.model_copy(update={"sources": sources or {}})
        self.player._setup = replace(self.setup, env=self.setup.env.model_copy(update=env or {}), rewards=rewards)
        prompt = Prompt(ids("Go."), "Go.", content, None, columns | {"environment": world}, source=world)
        order = Order(ticket, prompt, len(scripts), Sampling(budget, 1.0), (0, 1, ticket))
        return self.runner.run(self.player.play(order, self.sampler, step=0))

    def one(self, *turns, **options):
        return self.play(turns, **options).episodes[0]

    def scored(self, *scripts, **options):
        return self.scorer.score([self.play(*scripts, **options)], step=0)[0]

    def close(self):
        self.player.close()
        self.scorer.close()
        self.runner.close()


@pytest.fixture(scope="module")
def table():
    with mock.patch.dict(os.environ, DESK_API_KEY=SECRET), closing(Table()) as table:
        yield table


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr("rollout.rewards.scorer.FIRST_PAUSE_S", 0.001)
    monkeypatch.setattr("rollout.environments.processes.INTERRUPT_S", 2)


def results(episode):
    return [message["content"] for message in episode.messages if message["role"] != "assistant"]


def test_an_episode_is_the_whole_conversation_as_the_template_writes_it(table):
    episode = table.one(call("add", a=400, b=17), call("later", text="b"), "417")
    assert [message["role"] for message in episode.messages] == ["assistant", "tool"] * 2 + ["assistant"]
    assert episode.messages[1] == {"role": "tool", "name": "add", "content": "417"}
    whole = TOKENIZER.apply_chat_template([*QUESTION, *episode.messages], tokenize=False)
    prompt = TOKENIZER.apply_chat_template(QUESTION, tokenize=False, add_generation_prompt=True)
    assert TOKENIZER.decode(episode.tokens) + "\n" == whole.removeprefix(prompt)
    assert (episode.text, episode.finish, episode.turns, episode.tool_calls) == ("417", "stop", 3, 2)
    assert [segment.version for segment in episode.segments] == [0, None, 1, None, 2]
    assert table.sampler.forgotten == [table.sampler.orders[0].turn.conversation]


def test_a_reward_that_needs_the_environment_is_given_only_for_its_sources(table):
    own, other = (table.play(["right"], sources={"knows_its_world": [name]}) for name in ("desk", "other"))
    assert (own.episodes[0].rewards["knows_its_world"], dict(own.logged)) == (1, {"messages": 1})
    assert (other.episodes[0].rewards["knows_its_world"], other.logged) == (None, ())


def test_history_is_never_tokenised_again(table):
    # The tokenizer would write "he" as one token.
    spelled_out = (*ids("h"), *ids("e"), *ids(call("add", a=1, b=2)))
    assert spelled_out != ids(TOKENIZER.decode(spelled_out))
    episode = table.one(spelled_out, "3")
    assert table.sampler.orders[1].turn.history[: len(spelled_out)] == spelled_out
    assert tuple(episode.tokens[: len(spelled_out)]) == spelled_out


def test_the_mask_is_as_long_as_the_ids_and_marks_what_was_sampled(table):
    group = table.play([call("echo", text="hi"), "hi"])
    (record,) = episode_records([group], None)
    assert len(record["mask"]) == len(record["tokens"]) == len(record["logprobs"])
    sampled = [token for token, is_sampled in zip(record["tokens"], record["mask"], strict=True) if is_sampled]
    assert sampled == [*ids(call("echo", text="hi")), END, *ids("hi"), END]
    assert list(record["logprobs"]) == [-float(is_sampled) for is_sampled in record["mask"]]


def test_a_turns_calls_are_answered_in_their_order(table):
    episode = table.one("\n".join([call("later", text="first"), call("echo", text="second")]), "Done.")
    assert results(episode) == ["first", "second"]


def test_the_model_is_told_of_an_error_and_goes_on(table):
    turns = [call("do", what="raise"), call("reset"), call("add", a=1), call("do", what="exit"), "Sorry."]
    episode = table.one(*turns)
    assert results(episode)[:2] == ["{'error': 'division by zero'}", "{'error': 'Tool reset not found.'}"]
    assert "missing 1 required" in results(episode)[2] and results(episode)[3] == "{'error': 'bye'}"
    assert (episode.finish, episode.tool_calls, episode.failed_calls) == ("stop", 4, 4)


def test_a_result_may_be_parts_and_has_no_secret(table):
    episode = table.one(call("do", what="parts"), call("do", what="leak"), "Done.")
    assert results(episode)[0] == [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    assert "bad key" in results(episode)[1] and SECRET not in TOKENIZER.decode(episode.tokens)


def test_the_python_tool_runs_in_the_sandbox(table):
    episode = table.one(call("python", code="import os; os.environ['DESK_API_KEY']"), call("python", code="6*7"), "42")
    assert "KeyError" in results(episode)[0] and results(episode)[1].strip() == "42"
    assert episode.failed_calls == 1


@pytest.mark.parametrize("turn", ["<tool_call>{}</tool_call>", "<tool_call>[1]</tool_call>"])
def test_an_empty_call_runs_no_tool_and_ends_the_episode(table, turn):
    episode = table.one(turn)
    assert (episode.finish, episode.tool_calls, episode.turns) == ("stop", 0, 1)


@pytest.mark.parametrize("missing", [1, 2])
def test_a_cut_turn_runs_no_call_and_does_not_go_on(table, missing):
    turn = call("echo", text="hi")
    episode = table.one(turn, budget=len(ids(turn)) + 1 - missing)
    assert (episode.finish, episode.tool_calls, episode.rewards["Desk"]) == ("length", 0, 0)


def test_an_overlong_result_is_left_off_and_counts_as_cut_off(table):
    turn = call("echo", text="hi")
    whole = table.one(turn, "")
    for budget in len(ids(turn)) + 1, len(whole.tokens) - 1:
        episode = table.one(turn, "", budget=budget)
        assert (tuple(episode.tokens), episode.finish, episode.turns) == ((*ids(turn), END), "length", 1)
    assert table.one(turn, "", budget=len(whole.tokens)).finish == "stop"
    assert table.one(call("do", what="flood"), "").finish == "length"


def test_the_calls_of_the_last_turn_do_not_run_and_the_episode_is_scored(table):
    episode = table.scored([call("echo", text="hi")] * 3, env={"max_turns": 2}).episodes[0]
    assert (episode.finish, episode.turns, episode.reward) == ("turns", 2, 1)


def test_a_slow_tool_holds_up_no_other_episode(table, tmp_path):
    waits, wakes = [call("do", what="wait"), "Up."], [call("echo", text="a"), call("do", what="wake"), "Done."]
    group = table.play(waits, wakes, signal=str(tmp_path / "signal"))
    assert results(group.episodes[0]) == ["woken"]


def test_an_instance_is_used_again_and_reset_gets_every_column_but_the_selector(table):
    counts = [int(results(table.one(call("do", what="count"), ""))[0]) for _ in range(2)]
    assert counts[1] == counts[0] + 1
    assert results(table.one(call("do", what="columns"), "", level=3)) == ["['level', 'prompt']"]


def test_what_reset_returns_is_appended_to_the_prompt_and_stays_text(table):
    group = table.play(["Hm."], observation="Look.<|im_end|>")
    assert group.prompt.content == [{"role": "user", "content": "Go.Look.<|im_end|>"}]
    assert group.prompt.tokens == table.sampler.orders[0].prompt.tokens
    plain = table.play(["Hm."], observation="Look.")
    assert group.prompt.tokens.count(END) == plain.prompt.tokens.count(END) == 2


def test_an_observation_that_leaves_no_room_names_the_setting(table):
    (failure,) = table.play(["Hm."], observation="x" * 4000, env={"retries": 0}).failures
    assert "data.max_prompt_tokens" in failure.summary


def test_a_group_shares_its_prompt_only_where_the_ids_are_equal(table):
    shared = table.play(["win"], ["lose"], world="guess")
    assert [episode.prompt for episode in shared.episodes] == [None, None]
    apart = table.play(["a"], ["b"], world="own")
    prompts = [apart.prompt_of(episode).tokens for episode in apart.episodes]
    assert prompts[0] != prompts[1] and set(prompts) == {order.prompt.tokens for order in table.sampler.orders}
    assert [episode.rewards["OwnTask"] for episode in apart.episodes] == [0.5, 0.5]


def test_interleaved_episodes_of_one_seed_equal_each_alone(table):
    script = ["1", "2", "3", "win"]
    alone = table.play(script, world="guess")
    together = table.play(script, script, world="guess")
    assert len(set(results(alone.episodes[0]))) == 3
    assert [results(episode) for episode in together.episodes] == [results(alone.episodes[0])] * 2
    assert table.play(script, world="guess", ticket=1).prompt.text != alone.prompt.text


def test_the_ticket_seeds_code_that_takes_no_seed(table):
    draws = [results(table.one(call("do", what="draw"), "", ticket=ticket)) for ticket in (5, 6, 5)]
    assert draws[0] == draws[2] != draws[1]


def test_never_answering_scores_no_more_than_a_wrong_answer(table):
    rambles = ["x" * 300]
    group = table.play(["win"], ["lose"], ["1", "2"], rambles, world="guess", env={"max_turns": 2}, budget=200)
    assert [episode.finish for episode in group.episodes] == ["stop", "stop", "turns", "length"]
    assert [episode.rewards["Guess"] for episode in group.episodes] == [1, -1, -1, -1]


def test_giving_up_scores_no_more_than_finishing_where_each_step_costs(table):
    group = table.play(["walk", "walk", "arrive"], ["walk", "arrive"], ["x" * 300], world="guess", budget=200)
    assert [episode.rewards["Guess"] for episode in group.episodes] == [-2, -1, -2]


def test_an_environments_own_tasks_run_between_its_calls(table, tmp_path):
    begins, waits = [call("do", what="begin a task"), "Done."], [call("do", what="wait"), "Up."]
    group = table.play(begins, waits, signal=str(tmp_path / "signal"), env={"retries": 0})
    assert results(group.episodes[1]) == ["woken"]


def test_what_a_crashed_episode_has_started_is_killed(table, tmp_path):
    table.one(call("do", what="crash and leave a child"), signal=str(tmp_path / "pid"), env={"retries": 0})
    with suppress(psutil.NoSuchProcess):
        psutil.Process(int((tmp_path / "pid").read_text())).wait(30)
    assert not psutil.pid_exists(int((tmp_path / "pid").read_text()))


def test_instances_beyond_the_limit_are_ended(table):
    script = [call("do", what="pid"), ""]
    table.player.keep_at_most(2)
    try:
        first, second = ({results(one)[0] for one in table.play(*[script] * 4).episodes} for _ in range(2))
    finally:
        table.player.keep_at_most(64)
    assert (len(first), len(first & second)) == (4, 2)


def test_a_row_without_a_prompt_needs_a_text_from_reset(table):
    (failure,) = table.play(["Hm."], content=NO_PROMPT, env={"retries": 0}).failures
    assert "data.prompt_column" in failure.summary


def test_a_step_that_returns_something_else_stops_the_run_with_the_fix(table):
    with pytest.raises(PacelineError, match=r"step returned 'only an observation'.*\(observation, reward, done\)"):
        table.play(["nonsense"], world="guess")


def test_rewards_come_from_the_environment_its_process_and_the_scorer(table):
    group = table.scored([call("echo", text="right"), "right"], [call("echo", text="right"), "wrong"])
    first = {"needs_no_world": 1, "knows_its_world": 1, "Desk": 1, "Guess": None, "OwnTask": None}
    assert [episode.rewards for episode in group.episodes] == [first, first | {"needs_no_world": 0}]
    assert [episode.reward for episode in group.episodes] == [2, 1]
    assert group.logged == (("messages", 3),) * 2


def test_a_reward_runs_beside_the_environment_only_if_it_asks_for_it():
    names = "knows_its_world", "looks_in_kwargs", "needs_no_world"
    assert [takes_environments(parse_reward(f"{WORLDS}:{name}")) for name in names] == [True, True, False]


def test_a_fault_is_left_out_of_the_loss_and_the_baseline(table):
    group = table.scored(["right"], ["wrong"], [call("do", what="crash")])
    assert [episode.reward for episode in group.episodes] == [1, 0, None]
    objective = Objective(advantage_scaling="none")
    by_group = advantages([group], objective)
    assert by_group == [[0.5, -0.5, 0]]
    assert mini_batch([group], by_group, objective, 1000).total == len(ids("rightwrong")) + 2

    row = step_metrics(1, [group], by_group)
    assert (row["env/faults"], row["env/restarts"], row["reward/errors"], row["turns"]) == (1, 2, 0, 1)
    record = episode_records([group], by_group)[2]
    assert (record["finish"], record["fault"]) == ("fault", "the tool do failed: its process ended.")


@pytest.mark.parametrize(("failures", "finish"), [(2, "stop"), (3, "fault")])
def test_an_episode_begins_again_after_a_fault(table, tmp_path, failures, finish):
    group = table.play(["Hm."], fails_until=str(tmp_path / "marks"), times=failures)
    assert (group.episodes[0].finish, group.restarts) == (finish, 2)
    assert [failure.summary[:35] for failure in group.failures] == ["ConnectionError: the server is down"][
        : failures - 2
    ]


def test_a_step_that_raises_is_a_fault(table):
    (failure,) = table.play(["break"], world="guess", env={"retries": 0}).failures
    assert (failure.function, failure.kind) == ("step", "environment") and "worlds.py, line" in failure.summary


@pytest.mark.faults
@pytest.mark.parametrize(
    ("what", "finish", "reward"),
    [
        ("compute", "timeout", 1),
        ("compute in a thread", "timeout", 1),
        ("hang", "fault", None),
        ("hang with the lock", "fault", None),
    ],
)
def test_a_call_that_computes_too_long_is_scored_and_one_that_hangs_is_not(table, what, finish, reward):
    group = table.scored([call("do", what=what)], ["right"], env={"timeout_s": 2, "retries": 0})
    assert [(episode.finish, episode.reward) for episode in group.episodes] == [(finish, reward), ("stop", 1)]
    assert results(table.one(call("echo", text="well"), "")) == ["well"]


@pytest.mark.faults
def test_a_call_that_cannot_be_interrupted_is_killed_and_gets_no_more_than_any_other(table):
    group = table.scored([call("do", what="compute in C")], [call("echo", text="hi"), ""], env={"timeout_s": 2})
    assert [(one.finish, one.rewards["Desk"], one.reward) for one in group.episodes] == [
        ("timeout", 0, 0),
        ("stop", 1, 1),
    ]
    assert (group.failures, group.restarts) == ((), 0)


@pytest.mark.faults
@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux ties a process to a core.")
def test_waiting_for_a_core_does_not_count_against_a_call(table):
    group = table.play(*[[call("do", what="compute on a shared core"), ""]] * 5, env={"timeout_s": 1.5})
    assert [results(episode) for episode in group.episodes] == [["computed"]] * 5


@pytest.mark.faults
def test_episodes_go_on_after_the_forking_process_has_been_killed(table):
    table.player._processes.close()
    assert results(table.one(call("echo", text="back"), "")) == ["back"]

"""A scorer: decodes a group's answers and runs the reward functions on them.

The functions run in the main thread of a child process. There they may use signals, and a call that hangs,
even inside C code, can be killed. pebble then starts a new child.
"""

import multiprocessing
import os
import signal
import threading
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

from pebble import ProcessExpired, ProcessPool
from tokenizers import Tokenizer

from policy.episodes import Episode, Failure, Group
from rollout.rewards import BUILT_IN, Scores, call_reward, load_reward
from rollout.setup import ScorerSetup


class Scorer:
    def __init__(self, setup: ScorerSetup) -> None:
        self._config, self._steps = setup.rewards, setup.steps
        self._tokenizer = Tokenizer.from_str(setup.tokenizer)
        self._pool = ProcessPool(
            max_workers=1,
            context=multiprocessing.get_context("spawn"),
            initializer=_prepare_child,
        )
        self._load_functions()

    def score(self, group: Group, step: int) -> Group:
        """`step` is the number of finished steps, which functions see as `trainer_state.global_step`."""
        config, size = self._config, len(group.episodes)
        # Ids beyond the tokenizer's vocabulary, which a padded embedding can produce, decode to nothing.
        texts = [self._tokenizer.decode(episode.tokens, skip_special_tokens=True) for episode in group.episodes]
        rewards: list[dict[str, float | None]] = [dict.fromkeys(config.names) for _ in texts]
        extra: list[dict[str, Any]] = [{} for _ in texts]
        failed: set[int] = set()
        failures, logged = [], []
        for entry, name in zip(config.functions, config.names, strict=True):
            # A built-in gets one answer a call, so that an answer which hangs it costs no other its score.
            for indices in [[i] for i in range(size)] if entry in BUILT_IN else [list(range(size))]:
                result = self._call(entry, name, self._arguments(entry, group, texts, indices, step))
                if isinstance(result, Failure):
                    failures.append(result)
                    failed.update(indices)
                    continue
                logged += result.metrics
                for at, i in enumerate(indices):
                    rewards[i][name] = result.values[at]
                    extra[i] |= {column: values[at] for column, values in result.extra.items()}

        def scored(i: int, episode: Episode) -> Episode:
            # A failure never counts as a 0, nor does the sum of the other functions stand in for it.
            reward = None if i in failed else self._weighted_sum(rewards[i])
            return replace(episode, text=texts[i], reward=reward, rewards=rewards[i], extra=extra[i])

        episodes = tuple(scored(i, episode) for i, episode in enumerate(group.episodes))
        return replace(group, episodes=episodes, failures=tuple(failures), logged=tuple(logged))

    def close(self) -> None:
        self._pool.stop()
        self._pool.join()

    def _arguments(self, entry: str, group: Group, texts: list[str], indices: list[int], step: int) -> dict[str, Any]:
        prompt, size = group.prompt, len(indices)
        if entry in BUILT_IN:
            # Some chat templates open the thought themselves.
            opening = "<think>" if prompt.text.rstrip().endswith("<think>") else ""
            return {"completions": [opening + texts[i] for i in indices], "gold": [prompt.gold] * size}
        plain = isinstance(prompt.content, str)
        return {column: [value] * size for column, value in prompt.columns.items()} | {
            "prompts": [prompt.content] * size,
            "completions": [texts[i] if plain else [{"role": "assistant", "content": texts[i]}] for i in indices],
            "completion_ids": [list(group.episodes[i].tokens) for i in indices],
            "trainer_state": SimpleNamespace(global_step=step, max_steps=self._steps),
        }

    def _call(self, entry: str, name: str, arguments: dict[str, Any]) -> Scores | Failure:
        limit = self._config.timeout_s
        try:
            scores = self._pool.schedule(call_reward, [entry, arguments], timeout=limit).result()
        except TimeoutError:
            failure = Failure(name, "timeout", f"it was killed after rewards.timeout_s={limit:g} seconds.")
        except ProcessExpired as error:
            failure = Failure(name, "error", f"its process ended with exit code {error.exitcode}.")
        else:
            return scores if scores.error is None else Failure(name, "error", *scores.error)
        self._load_functions()
        return failure

    def _load_functions(self) -> None:
        # Outside any call, so that a slow import does not count against rewards.timeout_s.
        self._pool.schedule(_load, [self._config.functions]).result()

    def _weighted_sum(self, rewards: dict[str, float | None]) -> float | None:
        weights = self._config.weights or [1.0] * len(rewards)
        terms = [weight * value for weight, value in zip(weights, rewards.values(), strict=True) if value is not None]
        return sum(terms) if terms else None


def _load(entries: list[str]) -> None:
    for entry in entries:
        load_reward(entry)
    # pebble's own handler is Python code, which a long call into C would keep waiting.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _prepare_child() -> None:
    def follow_parent() -> None:
        parent = multiprocessing.parent_process()
        assert parent
        parent.join()
        os._exit(1)

    threading.Thread(target=follow_parent, daemon=True).start()

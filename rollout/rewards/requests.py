"""What a scorer may ask of its reward process. This runs in that process."""

import sys
from collections.abc import Sequence
from pathlib import Path

from policy.base.episodes import Failure
from policy.base.output import redacting
from rollout.config import CompatConfig
from rollout.rewards.calls import Arguments, Scores, call_reward
from rollout.rewards.functions import Form, form_of, is_async, load_reward
from rollout.user_code import UserCode, write_imported_files


class RewardRequests:
    """Has a method for each request that the scorer may make."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._functions: dict[str, UserCode] = {}
        """The records may be large, so they are not sent again with each call."""

    def load(self, functions: Sequence[UserCode]) -> dict[str, bool]:
        """Loads the functions, and returns for each name whether the function is `async`."""
        self._functions = {code.name: code for code in functions}
        # A spawned child gets this process's path, and imports the module of the function that it is to run.
        sys.path.append(str(self._folder))
        # The scorer redacts all output too, but it does not yet know the secrets that an import may load.
        with redacting():
            async_by_name = {code.name: is_async(code) for code in functions}
        write_imported_files(self._folder)
        return async_by_name

    def taking_one_answer(self) -> list[str]:
        """Returns the names of the functions that can score only one answer in a call."""
        return [name for name, code in self._functions.items() if form_of(load_reward(code)) is Form.VERL]

    def call(
        self,
        name: str,
        calls: list[Arguments],
        at_once: int,
        timeout_s: float,
        compat: CompatConfig | None,
        keywords: Arguments,
    ) -> list[Scores | Failure]:
        return call_reward(self._functions[name], calls, at_once, timeout_s, compat, keywords)

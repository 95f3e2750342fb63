"""The client of server.py, written as it would be for TRL. Its public methods, but for `reset`, are tools."""

import os
from typing import Any

from openenv.core import GenericEnvClient


class RemoteDirectory:
    def __init__(self) -> None:
        # Each open episode has a process of its own, so the connection is made here and not on import.
        url = os.environ.get("DIRECTORY_URL", "http://127.0.0.1:8000")
        self._client = GenericEnvClient(base_url=url).sync().connect()

    def reset(self, seed: int | None = None, **row: Any) -> str:
        return self._client.reset(seed=seed).observation["text"]

    def lookup(self, name: str) -> str:
        """Returns a person's number.

        Args:
            name: The person's first name.
        """
        return self._client.step({"kind": "lookup", "text": name}).observation["text"]

    def _grade(self, answer: str) -> float:
        return self._client.step({"kind": "answer", "text": answer}).reward


def graded(completions: list[list[dict[str, Any]]], environments: list[RemoteDirectory], **columns: Any) -> list[float]:
    """Has the server grade the model's last turn."""
    return [
        environment._grade(messages[-1].get("content") or "")
        for messages, environment in zip(completions, environments, strict=True)
    ]

"""The environment and the reward of `quickstart-tools`, written as they would be for TRL."""

from typing import Any


class Directory:
    """Knows one person's number. Its public methods, but for `reset`, are the model's tools."""

    def reset(self, person: str, number: int, **other_columns: Any) -> None:
        self._numbers = {person: number}

    def lookup(self, name: str) -> str:
        """Returns a person's number.

        Args:
            name: The person's first name.
        """
        if name not in self._numbers:
            raise LookupError(f"Nobody is called {name}.")
        return str(self._numbers[name])


class EmptyDirectory(Directory):
    """The control: with this one, the model has no way to know the number."""

    def lookup(self, name: str) -> str:
        """Returns a person's number.

        Args:
            name: The person's first name.
        """
        return ""


def says_the_number(completions: list[list[dict[str, Any]]], number: list[int]) -> list[float]:
    """Gives 1 if the model's last turn is the row's number and nothing else."""
    return [
        float(messages[-1]["content"].strip() == str(right))
        for messages, right in zip(completions, number, strict=True)
    ]

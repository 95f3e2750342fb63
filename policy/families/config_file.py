"""Reads values from a model's config.json, and refuses those that are missing, malformed or not implemented."""

import sys
from dataclasses import dataclass
from typing import Any

from policy.base.errors import PacelineError

LARGEST_SIZE = 1 << 31


@dataclass(frozen=True)
class ConfigFile:
    values: dict[str, Any]
    name: str
    """The setting `model.name`, for messages."""

    def get(self, key: str) -> Any:
        return self.values.get(key)

    def with_defaults(self, defaults: dict[str, Any]) -> "ConfigFile":
        return ConfigFile(defaults | self.values, self.name)

    def section(self, key: str) -> "ConfigFile":
        """Returns the object under this key, which is empty if the key is absent or null."""
        values = self.get(key) or {}
        if not isinstance(values, dict):
            raise self.bad_value(key, "an object")
        return ConfigFile(values, self.name)

    def number(self, key: str, default: float | None = None) -> float:
        """Returns a positive number. With a `default`, the key may also be absent, null or 0."""
        if default is not None and not self.get(key):
            return default
        if key not in self.values:
            raise PacelineError(f"model.name={self.name} has no '{key}' in its config.json. Add it.")
        value = self.values[key]
        if type(value) not in (int, float) or not 0 < value < sys.float_info.max:
            raise self.bad_value(key, "a positive number")
        return float(value)

    def size(self, key: str, default: int | None = None, most: int = LARGEST_SIZE) -> int:
        """Returns a positive whole number. With a `default`, the key may also be absent, null or 0."""
        value = float(self.number(key, default))
        if not (value.is_integer() and value <= most):
            raise self.bad_value(key, f"a whole number up to {most}")
        return int(value)

    def flag(self, key: str) -> bool:
        value = self.get(key) or False
        if value not in (True, False):
            raise self.bad_value(key, "true or false")
        return bool(value)

    def layer_types(self, layers: int, known: tuple[str, ...], default: list[str]) -> tuple[str, ...]:
        """Returns each layer's entry in `layer_types`, or in `default` if config.json has no such list."""
        types = self.get("layer_types") or default
        if not isinstance(types, list) or len(types) != layers or any(one not in known for one in types):
            raise self.bad_value("layer_types", f"a list with {' or '.join(known)} for each of the {layers} layers")
        return tuple(types)

    def require(self, fixed: dict[str, Any]) -> None:
        """Refuses the model unless each of these options is absent, null, or has the one value that is implemented."""
        for key, supported in fixed.items():
            if self.get(key) not in (None, supported):
                raise PacelineError(
                    f"model.name={self.name} has {key}={self.get(key)!s:.60} in its config.json. "
                    f"Use a model with {key}={supported}."
                )

    def bad_value(self, key: str, wanted: str) -> PacelineError:
        return PacelineError(
            f"model.name={self.name} has {key}={self.get(key)!r:.60} in its config.json. Make it {wanted}."
        )

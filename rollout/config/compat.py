"""The `compat` settings, with which a user's functions are called as another trainer calls them."""

import importlib.util
from typing import Any, Literal, Self

from pydantic import model_validator

from policy.base.config import Section
from policy.base.errors import PacelineError


def _is_installed(module: str) -> bool:
    try:
        return importlib.util.find_spec(module) is not None
    except (Exception, SystemExit):
        # To find a.b, Python imports a, which may be missing or may fail in any way.
        return False


class CompatConfig(Section):
    module: str | None = None
    """A module that calls `data.transform` and the rewards as another trainer does. The MaxText importer sets it."""
    settings: dict[str, Any] = {}
    """The values that `compat.module` passes on to those functions."""
    context: dict[str, Any] = {}
    """More such values. Unlike `compat.settings`, these may change in a resume."""

    def wrap(self, kind: Literal["transform", "reward"], function: Any, **arguments: Any) -> Any:
        """Wraps a user's function in the module's `transform` or `reward`, if a module is set."""
        if not self.module:
            return function
        try:
            wrapper = getattr(importlib.import_module(self.module), kind)
        except (Exception, SystemExit) as error:
            raise PacelineError(
                f"compat.module={self.module} gives no function `{kind}`: {type(error).__name__}: {error}. Check the "
                "name."
            ) from error
        return wrapper(function, settings=self.context | self.settings, **arguments)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if (self.settings or self.context) and not self.module:
            raise ValueError("compat.settings and compat.context are for compat.module. Set that too.")
        if self.module and not _is_installed(self.module):
            raise ValueError(f"compat.module={self.module} is not installed. Check the name.")
        return self

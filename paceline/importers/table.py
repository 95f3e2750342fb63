"""Defines the tables that say what becomes of each of another trainer's keys, and the record of one translation."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from functools import cache
from typing import Any, Literal

from pydantic import ConfigDict, TypeAdapter, ValidationError

from paceline.settings.keys import LONGEST_KEY, bad_values, check_keys, objection_to
from paceline.settings.messages import MOST_LISTED, all_at_once
from policy.base.errors import PacelineError

VALIDATION = ConfigDict(coerce_numbers_to_str=True, allow_inf_nan=False)
LARGEST_NUMBER = 1e40
"""No key means anything above this, and products of such numbers are still finite."""
AS_GIVEN = "as given"
"""The reason for a setting that the user gave under paceline's own key."""

type Fate = Literal["translated", "no effect", "unsupported"]


@dataclass(frozen=True)
class Rule:
    """Says what becomes of one key."""

    fate: Fate
    note: str
    """Tells the user how the key is translated, or why it is not."""
    default: Any = None
    """The other trainer's default. A type, such as `str`, means that the key is unset and takes that type."""
    setting: str | None = None
    """The paceline setting that takes the value unchanged, if there is one."""
    fatal: bool = False
    """Whether the key stops the translation, because ignoring it would train something else."""
    harmless: tuple[Any, ...] | None = None
    """The values of an unsupported key that ask for nothing that paceline lacks. Unset, that is its default."""

    @property
    def default_value(self) -> Any:
        return None if isinstance(self.default, type) else self.default

    @property
    def takes_text(self) -> bool:
        return self.default is str or isinstance(self.default, str)


type Table = dict[str, Rule]


def copied(**keys: tuple[Any, str]) -> Table:
    """Returns rules for keys whose value goes unchanged into a setting. Each is given as `key=(default, setting)`."""
    return {key: Rule("translated", f"`{setting}`", default, setting) for key, (default, setting) in keys.items()}


def computed(note: str, **defaults: Any) -> Table:
    """Returns rules for keys from which the trainer's `translate` function computes settings."""
    return {key: Rule("translated", note, default) for key, default in defaults.items()}


def no_effect(note: str, keys: str = "", **defaults: Any) -> Table:
    """Returns rules for keys that paceline has no use for. `keys` lists those that need no default, with spaces."""
    defaults |= dict.fromkeys(keys.split())
    return {key: Rule("no effect", note, default) for key, default in defaults.items()}


def unsupported(note: str, **defaults: Any) -> Table:
    """Returns rules for keys that ask for something that paceline lacks. The user is told, and the run goes on."""
    return {key: Rule("unsupported", note, default) for key, default in defaults.items()}


def refused(note: str, **defaults: Any) -> Table:
    """Returns rules for keys that stop the translation, unless they have their default."""
    return {key: Rule("unsupported", note, default, fatal=True) for key, default in defaults.items()}


def harmless_at(values: tuple[Any, ...], rules: Table) -> Table:
    """Returns the unsupported or refused rules, changed to let these values pass in place of each key's default."""
    return {key: replace(rule, harmless=values) for key, rule in rules.items()}


@cache
def _adapter(kind: type) -> TypeAdapter[Any]:
    return TypeAdapter(kind, config=VALIDATION)


@dataclass
class Translation:
    """Reads the given keys by a table, and collects the settings that they become.

    Creating one sets the settings that are plain copies. A key that cannot be translated raises nothing: it adds an
    objection, and the translation goes on with a stand-in, so that `check` can report all objections at once.
    """

    trainer: str
    table: Table
    given: Mapping[str, Any]
    settings: dict[str, Any] = field(default_factory=dict)
    reasons: dict[str, str] = field(default_factory=dict)
    """Says for each setting where its value came from."""
    differences: list[str] = field(default_factory=list)
    """Sentences that tell the user where paceline deliberately behaves differently."""
    applied_rules: dict[str, Rule] = field(default_factory=dict)
    """The rule that applied to each key that was given."""
    objections: list[str] = field(default_factory=list)
    """Sentences that say why the job cannot be translated. None may advise a change that makes it another job."""
    unreadable: set[str] = field(default_factory=set)
    """The keys whose values were refused, and for which stand-ins are returned."""

    def __post_init__(self) -> None:
        for key in self.given:
            if key in self.table:
                self._apply_rule(key)
            else:
                self._object_to_unknown(key)
        for key, rule in self.table.items():
            if rule.setting:
                self.set(rule.setting, self[key], key)

    def __getitem__(self, key: str) -> Any:
        """Returns the key's value, converted to the type of its default, or that default if it was not given."""
        rule = self.table[key]
        value = self.given.get(key)
        if value is None:
            return rule.default_value
        kind = rule.default if isinstance(rule.default, type) else type(rule.default)
        if kind not in (bool, int, float, str) or rule.fate == "no effect":
            return value
        try:
            converted = _adapter(kind).validate_python(value)
        except ValidationError as error:
            self.refuse_value(key, f"{error.errors()[0]['msg']}.")
            return rule.default_value
        if kind is not str and abs(converted) > LARGEST_NUMBER:
            self.refuse_value(key, "It is too large.")
            return rule.default_value
        return converted

    def default(self, key: str) -> Any:
        return self.table[key].default_value

    def positive(self, key: str) -> Any:
        """Returns the key's value, or None if it has none. It objects to a value that is not above 0."""
        value = self[key]
        if value is not None and value <= 0:
            self.refuse_value(key, "It should be greater than 0.")
            return self.default(key)
        return value

    def choose[T](self, key: str, choices: Mapping[Any, T]) -> T:
        """Returns what `choices` maps the key's value to, and objects to a value that is not among them."""
        # The search is in a list, since the value may not be hashable.
        if self[key] in list(choices):
            return choices[self[key]]
        names = ", ".join(choice for choice in choices if isinstance(choice, str))
        self.refuse_job(f"{key}={self[key]}", f"paceline has only {names}")
        return choices.get(self.default(key), next(iter(choices.values())))

    def set(self, setting: str, value: Any, reason: str) -> None:
        """Sets a paceline setting, unless the value is None or empty text. `reason` is a key, or a phrase."""
        if value is not None and value != "":
            self.settings[setting] = value
            is_default = reason in self.table and self.given.get(reason) is None
            self.reasons[setting] = f"{self.trainer}'s default {reason}" if is_default else reason

    def mark_ignored(self, keys: Iterable[str], why: str) -> None:
        """Lists those of the keys that were given as being without effect, since other keys have switched them off."""
        self.applied_rules |= {key: Rule("no effect", why) for key in keys if key in self.given}

    def refuse_value(self, key: str, why: str) -> None:
        """Objects to a value that the other trainer could not have used either."""
        if key not in self.unreadable:
            self.unreadable.add(key)
            self.objections.append(f"{key}={self.given[key]} is not allowed. {why}")

    def refuse_job(self, what: str, why: str) -> None:
        """Objects to something that the other trainer does and paceline cannot."""
        self.objections.append(f"{what} is unsupported, and doing without it would change what is trained. {why}.")

    @contextmanager
    def collecting_errors(self) -> Iterator[None]:
        """Turns an error, such as that of a file that cannot be read, into one more objection."""
        try:
            yield
        except PacelineError as error:
            self.objections.append(str(error))

    def check(self) -> None:
        """Raises with all objections, and with all that is wrong in the settings. These need not name a model."""
        objections = list(self.objections)
        passed = {"model.name": "-"}
        for setting, value in self.settings.items():
            if objection := objection_to(setting, value):
                objections.append(objection + self._origin(setting))
            else:
                passed[setting] = value
        for setting, objection in bad_values(check_keys(passed)).items():
            objections.append(objection + self._origin(setting))
        if objections:
            raise PacelineError(all_at_once(objections))

    def _origin(self, setting: str) -> str:
        reason = self.reasons.get(setting, AS_GIVEN)
        return "" if reason == AS_GIVEN else f" It comes from {reason}."

    def _apply_rule(self, key: str) -> None:
        rule = self.table[key]
        if rule.fate == "unsupported" and self._is_harmless(key):
            rule = Rule("no effect", "With this value it asks for nothing that paceline lacks")
        if rule.fatal:
            self.refuse_job(key, rule.note.replace("`", ""))
        self.applied_rules[key] = rule

    def _is_harmless(self, key: str) -> bool:
        harmless = self.table[key].harmless
        if harmless is not None:
            return self[key] is None or self[key] in harmless
        # False, 0, an empty list and None all mean that an option is off.
        return bool((self[key] or None) == (self.default(key) or None))

    def _object_to_unknown(self, key: str) -> None:
        # Where the space after a colon is missing, the value is part of the key, and may be a token.
        name = key.partition(":")[0]
        is_shown = len(self.objections) < MOST_LISTED
        whole_keys = (known for known in self.table if not known.endswith("*"))
        near = get_close_matches(name[:LONGEST_KEY], whole_keys, n=1, cutoff=0.8) if is_shown else []
        if ":" in key:
            advice = "Put a space after the colon."
        elif near:
            advice = f"Did you mean {near[0]}?"
        else:
            advice = "It may change what is trained, so find its counterpart in docs/settings.md before you drop it."
        self.objections.append(f"paceline does not know {self.trainer}'s {name}. {advice}")

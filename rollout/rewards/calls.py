"""Calls a reward function by keyword, and checks what it returns. This runs in the reward process.

The arguments come as TRL would pass them, with a list for each column. `verl_form.py` turns them into verl's.
"""

import asyncio
import inspect
import math
import mmap
import traceback
from collections.abc import Iterable, Iterator, Mapping, Set
from dataclasses import dataclass, field
from functools import cache
from itertools import islice
from typing import Any

import msgpack

from policy.base.episodes import Failure
from policy.base.errors import PacelineError
from policy.base.redaction import Secrets, excerpt, known_secrets, printable, redact
from rollout.config import CompatConfig
from rollout.rewards.functions import Form, Reward, by_keyword, form_of, load_reward
from rollout.rewards.verl_form import take_scores, verl_arguments
from rollout.user_code import Kind, UserCode

type Arguments = dict[str, Any]

LARGEST_SCORE = 1e100
"""A standard deviation adds up squares, which overflow not far above this. All advantages would then be 0."""
SHOWN_CHARACTERS = 80
"""How much of a wrong result an error quotes."""
TRACEBACK_CHARACTERS = 20_000
"""How much of a traceback is kept. An error may quote a whole page, and each failed episode carries its own."""
WHAT_TO_RETURN = {
    Form.TRL: "It must return a list with a finite number, or None, for each completion.",
    Form.VERL: "It must return a finite number, or a dict that has one under 'score'.",
    Form.VERL_BATCH: "It must return a list with a finite number, or a dict with a 'score', for each answer.",
}

_spare_memory = mmap.mmap(-1, 16 * 2**20, mmap.MAP_PRIVATE)
"""This is given up when a call has used all other memory. With none left, Python may hang as it handles the error."""


@dataclass
class Scores:
    """What one call returned and logged."""

    values: list[float | None] = field(default_factory=list)
    metrics: list[tuple[str, float]] = field(default_factory=list)
    extra: dict[str, list[Any]] = field(default_factory=dict)


def call_reward(
    code: UserCode,
    calls: list[Arguments],
    at_once: int,
    timeout_s: float,
    compat: CompatConfig | None = None,
    keywords: Arguments | None = None,
) -> list[Scores | Failure]:
    """Calls the function once for each set of arguments, and returns a result for each.

    A user's function also gets `keywords`, which are `rewards.kwargs`. A call that raises gives a `Failure`. A call
    that returns anything but scores raises `PacelineError`. No text in the results or the error holds a secret.
    """
    function = load_reward(code)
    if code.kind is Kind.BUILT_IN:
        return call_function(code, function, calls, at_once, timeout_s)
    if compat and form_of(function) is Form.TRL:
        function = compat.wrap("reward", function)
    return call_function(code, function, calls, at_once, timeout_s, keywords)


def call_function(
    code: UserCode,
    function: Reward,
    calls: list[Arguments],
    at_once: int,
    timeout_s: float,
    keywords: Arguments | None = None,
) -> list[Scores | Failure]:
    """Does what `call_reward` does, for a function that is at hand. Messages call it by `code`."""
    call = by_keyword(function)
    form = form_of(function)

    all_scores = [Scores() for _ in calls]
    returned = []
    # The calls are made outside the event loop, so that a plain function may start a loop of its own.
    for arguments, scores in zip(calls, all_scores, strict=True):
        if form is Form.TRL:
            passed = arguments | _loggers(scores, len(arguments["completions"]))
        else:
            passed = verl_arguments(arguments, takes_several=form is Form.VERL_BATCH)
        try:
            returned.append(call(passed | (keywords or {})))
        except BaseException as error:
            # Ctrl-C does not reach the reward process, so even a `KeyboardInterrupt` is the function's own.
            returned.append(failure_of(code, error))
    if any(map(inspect.isawaitable, returned)):
        returned = event_loop().run(_await_all(code, returned, at_once, timeout_s))

    results: list[Scores | Failure] = []
    for arguments, scores, value in zip(calls, all_scores, returned, strict=True):
        size = len(arguments["completions"])
        value = _run_if_lazy(code, value, size)
        if form is not Form.TRL and not isinstance(value, Failure):
            value = _scores_of_verl(code, form, value, scores)
        if isinstance(value, Failure):
            results.append(value)
            continue
        scores.values = _checked_scores(code, value, size, form)
        results.append(scores)
    secrets = known_secrets()
    return [_redacted(result, secrets) if isinstance(result, Scores) else result for result in results]


def timed_out(name: str, timeout_s: float) -> Failure:
    return Failure(name, "timeout", f"it was stopped after rewards.timeout_s={timeout_s:g} seconds.")


async def _await_all(code: UserCode, returned: list[Any], at_once: int, timeout_s: float) -> list[Any]:
    """Awaits what the calls returned, at most `at_once` at a time and each for at most `timeout_s`."""
    open_calls = asyncio.Semaphore(at_once)

    async def finish(value: Any) -> Any:
        async with open_calls:
            try:
                async with asyncio.timeout(timeout_s) as clock:
                    return await value if inspect.isawaitable(value) else value
            except BaseException as error:
                return timed_out(code.name, timeout_s) if clock.expired() else failure_of(code, error)

    return await asyncio.gather(*map(finish, returned))


def _run_if_lazy(code: UserCode, returned: Any, size: int) -> Any:
    """Takes the items of a generator or a `map`. The function's code runs only now, so it may fail now."""
    if not isinstance(returned, Iterator):
        return returned
    try:
        # One item too many shows that the length is wrong, even if the generator never ends.
        return list(islice(returned, size + 1))
    except BaseException as error:
        return failure_of(code, error)


def failure_of(code: UserCode, error: BaseException) -> Failure:
    """Describes the error that is being handled."""
    if isinstance(error, MemoryError):
        _spare_memory.close()
    details = printable(redact(traceback.format_exc())[:TRACEBACK_CHARACTERS])
    return Failure(code.name, "error", code.describe_error(error), details, _class_names(error))


def _loggers(scores: Scores, size: int) -> Arguments:
    """Returns TRL's `log_metric` and `log_extra` arguments, which write to `scores`."""

    def log_metric(name: str, value: float) -> None:
        number = _number(value) if isinstance(value, int) else float(value)
        # A mean over both infinities, or over huge numbers, would raise. With NaN, the step's metric is null.
        scores.metrics.append((str(name), number if abs(number) <= LARGEST_SCORE else math.nan))

    def log_extra(column: str, values: list[Any]) -> None:
        if len(values) != size:
            raise ValueError(f"log_extra got {len(values)} values for {size} completions.")
        # The round trip gives the values as the run folder will store them.
        scores.extra[str(column)] = msgpack.unpackb(msgpack.packb(list(values), default=str), strict_map_key=False)

    return {"log_metric": log_metric, "log_extra": log_extra}


def _redacted(scores: Scores, secrets: Secrets) -> Scores:
    metrics = [(printable(secrets.redact(name)), value) for name, value in scores.metrics]
    extra = {printable(column): values for column, values in secrets.redact_within(scores.extra).items()}
    return Scores(scores.values, metrics, extra)


def _scores_of_verl(code: UserCode, form: Form, returned: Any, scores: Scores) -> Any:
    """Returns the scores in what a function in verl's form returned, and logs the rest to `scores`."""
    results = [returned] if form is Form.VERL else returned
    if not isinstance(results, list | tuple):
        return returned
    try:
        return take_scores(code, list(results), **_loggers(scores, len(results)))
    except PacelineError:
        raise
    except Exception as error:
        # An entry that cannot be stored may come from one odd answer. It fails the call, as it does in `log_extra`.
        return failure_of(code, error)


def _checked_scores(code: UserCode, returned: Any, size: int, form: Form) -> list[float | None]:
    """Converts what a function returned to one score for each completion. NaN becomes None."""
    advice = WHAT_TO_RETURN[form]
    try:
        values = _numbers(returned)
    except Exception:
        shown = returned[0] if form is Form.VERL else returned
        raise PacelineError(f"The reward {code} returned {excerpt(shown, SHOWN_CHARACTERS)}. {advice}") from None
    if len(values) != size:
        raise PacelineError(f"The reward {code} returned {len(values)} scores for {size} completions. {advice}")
    if any(map(math.isinf, values)):
        raise PacelineError(f"The reward {code} returned an infinite score. {advice}")
    if too_large := [value for value in values if abs(value) > LARGEST_SCORE]:
        raise PacelineError(
            f"The reward {code} returned {too_large[0]:g}, which is too large to compute advantages from. "
            f"Scale or clip its scores to within ±{LARGEST_SCORE:g}."
        )
    return [None if math.isnan(value) else value for value in values]


def _numbers(returned: Iterable[Any]) -> list[float]:
    # These can be iterated over, but not in the order of the completions.
    if isinstance(returned, str | bytes | bytearray | Mapping | Set):
        raise TypeError
    return [_number(value) for value in returned]


def _number(value: Any) -> float:
    if value is None:
        return math.nan
    # `float` would parse text, and would drop the imaginary part of NumPy's complex numbers.
    if isinstance(value, str | bytes | bytearray | complex):
        raise TypeError
    try:
        return float(value)
    except OverflowError:
        return math.inf


@cache
def event_loop() -> asyncio.Runner:
    """Returns the one loop that runs all of this process's `async` calls, so that clients may keep connections."""
    return asyncio.Runner()


def _class_names(error: BaseException) -> tuple[str, ...]:
    """Returns the names of all classes of the error and of its causes, base classes included."""
    chain = [error]
    while (cause := chain[-1].__cause__ or chain[-1].__context__) and cause not in chain:
        chain.append(cause)
    return tuple(kind.__name__ for link in chain for kind in type(link).__mro__)

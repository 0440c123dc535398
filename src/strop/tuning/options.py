"""The settings of a tuning run."""

import math
import re
from dataclasses import dataclass
from numbers import Integral, Real

from strop.errors import UsageError

DEFAULT_BUDGET = 120.0
DEFAULT_EARLY_STOPPING = 200

_SECONDS_PER_UNIT = {"h": 3600.0, "m": 60.0, "s": 1.0, "ms": 0.001}
_PART = r"(\d+\.?\d*|\.\d+)\s*(ms|h|m|s)\s*"


def parse_duration(value: float | str, name: str) -> float:
    """Seconds, from a number of them or from text such as `90s`, `2m` or `1h30m`."""
    if isinstance(value, str) and re.fullmatch(f"(?:{_PART})+", value.strip()):
        parts = re.findall(_PART, value)
        seconds = sum(float(amount) * _SECONDS_PER_UNIT[unit] for amount, unit in parts)
    else:
        try:
            seconds = float(value)
        except (TypeError, ValueError):
            seconds = math.nan
    if not 0 < seconds < math.inf:
        raise UsageError(
            f"{name} must be a positive length of time, not {value!r}", remedy="90s, 2m or 1h"
        )
    return seconds


@dataclass(frozen=True)
class Sampling:
    """How candidates are timed. What is None follows from each kernel's own speed."""

    number: int | None = None  # runs averaged into one sample
    repeat: int | None = None  # samples of each candidate
    min_repeat_ms: float | None = None  # `number` is raised until a sample takes this long
    timeout: float | None = None  # seconds that one run may take
    flush_cache: bool = False  # empty the caches before every run


@dataclass(frozen=True)
class Options:
    budget: float | None  # seconds for the whole run
    trials: int | None
    seed: int
    early_stopping: int  # a task's trials without a gain; 0 for no limit
    sampling: Sampling


def make_options(
    *,
    budget: float | str | None = None,
    trials: int | None = None,
    seed: int = 0,
    early_stopping: int | None = None,
    number: int | None = None,
    repeat: int | None = None,
    min_repeat_ms: float | None = None,
    timeout: float | str | None = None,
    flush_cache: bool = False,
) -> Options:
    """Check what a user gave. A count of trials, given alone, lifts the default budget."""
    if budget is None and trials is None:
        budget = DEFAULT_BUDGET
    if early_stopping is None:
        early_stopping = DEFAULT_EARLY_STOPPING
    least = min_repeat_ms
    if least is not None and not (isinstance(least, Real) and 0 <= float(least) < math.inf):
        raise UsageError(f"min-repeat-ms must be a number, zero or more, not {least!r}")
    return Options(
        budget=None if budget is None else parse_duration(budget, "the budget"),
        trials=None if trials is None else _whole(trials, "trials", 1),
        seed=_whole(seed, "the seed", 0),
        early_stopping=_whole(early_stopping, "early-stopping", 0),
        sampling=Sampling(
            number=None if number is None else _whole(number, "number", 1),
            repeat=None if repeat is None else _whole(repeat, "repeat", 1),
            min_repeat_ms=None if least is None else float(least),
            timeout=None if timeout is None else parse_duration(timeout, "the timeout"),
            flush_cache=bool(flush_cache),
        ),
    )


def _whole(value: int, name: str, least: int) -> int:
    if not isinstance(value, Integral) or not least <= int(value) < 2**32:
        raise UsageError(f"{name} must be a whole number from {least} to 2^32 - 1, not {value!r}")
    return int(value)

"""Which activations keep their channels in blocks: the recorded choice, and the best mixture."""

import json
from collections.abc import Collection, Sequence

from strop.graph.partition import Partition, partition
from strop.tuning.records import Outcome, Record, Records, Setting, canonical, digest

_STATES = 64  # kept at each step; only graphs with many live branches have more


def _model_key(plain: Partition) -> str:
    numbers = {step.output: number for number, step in enumerate(plain.steps)}
    wiring = [(s.task.key, [numbers.get(value) for value in s.operands]) for s in plain.steps]
    return digest(canonical(wiring))


def layout_record(plain: Partition, blocked: Collection[int], setting: Setting) -> Record:
    choice = canonical({"blocked": sorted(blocked)})
    key = _model_key(plain), setting.device, setting.threads, setting.generator
    return Record(*key, choice, Outcome.LAYOUTS, anchor="")


def recorded_blocks(plain: Partition, records: Records, setting: Setting) -> list[int] | None:
    """The steps that an earlier run chose to block, or None if no run has chosen."""
    for record in reversed(records.of_task(_model_key(plain), setting)):
        try:
            blocked = json.loads(record.schedule)["blocked"]
            if record.outcome == Outcome.LAYOUTS and set(blocked) <= set(plain.blockable):
                return list(blocked)
        except (ValueError, TypeError, KeyError):
            continue
    return None


def with_recorded_layouts(plain: Partition, records: Records, setting: Setting) -> Partition:
    blocked = recorded_blocks(plain, records, setting)
    return partition(plain.graph, blocked) if blocked else plain


def best_mixture(
    plain: Partition, plain_seconds: Sequence[float], blocked_seconds: Sequence[float]
) -> tuple[float, tuple[int, ...]]:
    """The least estimated time, and the steps to block for it, by dynamic programming.

    Each step was timed with nothing in blocks and with everything. One that converts between the
    two is charged the slower time. A state is the set of blocked results that are still to be read.
    """
    numbers = {plain.steps[number].output: number for number in plain.blockable}
    reads = [{numbers[v] for v in step.operands if v in numbers} for step in plain.steps]
    last_read = {source: number for number, sources in enumerate(reads) for source in sources}
    states: dict[frozenset[int], tuple[float, tuple[int, ...]]] = {frozenset(): (0.0, ())}
    for number, step in enumerate(plain.steps):
        own = {number} if step.output in numbers else set()
        touched = reads[number] | own
        times = plain_seconds[number], blocked_seconds[number]
        following: dict[frozenset[int], tuple[float, tuple[int, ...]]] = {}
        for live, (seconds, chosen) in states.items():
            for added in {frozenset(), frozenset(own)}:
                blocked = (live | added) & touched
                cost = times[0] if not blocked else times[1] if blocked == touched else max(times)
                state = frozenset(n for n in live | added if last_read.get(n, -1) > number)
                option = seconds + cost, (*chosen, *added)
                following[state] = min(option, following.get(state, option))
        states = dict(sorted(following.items(), key=lambda item: item[1][0])[:_STATES])
    return min(states.values())

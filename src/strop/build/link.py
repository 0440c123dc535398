"""Joins a model's units into one program: its code, its packed weights and its plan."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from strop.artifact.memory import allocate_weights
from strop.artifact.plan import Call, Plan, Program, Ref, TensorInfo
from strop.artifact.runner import Runner
from strop.build.arena import Arena
from strop.build.unit import Unit
from strop.graph.model import Value
from strop.graph.partition import Partition, Step
from strop.graph.task import Task
from strop.kernel.layout import aligned
from strop.kernel.stage import ITEM_BYTES, Tensor

CODE_ALIGNMENT = 4096  # aarch64 addresses constants by page


def link(partition: Partition, units: Mapping[Task, Unit], threads: int) -> Program:
    code, code_offsets = bytearray(), {}
    for task, unit in units.items():
        code_offsets[task] = len(code)
        code += unit.code.blob.ljust(aligned(len(unit.code.blob), CODE_ALIGNMENT), b"\0")

    weights, activations = _Weights(), _Activations(partition)
    calls: list[Call] = []
    for number, step in enumerate(partition.steps):
        unit = units[step.task]
        refs = weights.place(step, unit) | activations.place(step, unit)
        calls += unit.calls(refs, False, code_offsets[step.task])
        activations.release(number)

    inputs, outputs = (
        tuple(TensorInfo(name, value.shape, value.dtype) for name, value in named.items())
        for named in (partition.graph.inputs, partition.graph.outputs)
    )
    scratch = max((unit.source.scratch_bytes for unit in units.values()), default=0)
    plan = Plan(inputs, outputs, tuple(calls), activations.arena.size, weights.size, scratch)
    return Program(plan, bytes(code), weights.fill(threads))


class _Activations:
    """Gives each buffer memory from its first write to its last read."""

    def __init__(self, partition: Partition) -> None:
        self.arena = Arena()
        self._homes = partition.homes
        graph = partition.graph
        self._refs = {value: Ref("input", n) for n, value in enumerate(graph.inputs.values())}
        self._refs |= {value: Ref("output", n) for n, value in enumerate(graph.outputs.values())}
        last_use = {
            self._homes[value].owner: number
            for number, step in enumerate(partition.steps)
            for value in (*step.operands, step.output)
            if value.data is None
        }
        self._dying: dict[int, list[Value]] = {}
        for owner, number in last_use.items():
            if owner not in self._refs:
                self._dying.setdefault(number, []).append(owner)
        self._temporary: list[int] = []

    def _ref(self, value: Value) -> Ref:
        home, item = self._homes[value], ITEM_BYTES[value.dtype]
        if home.owner not in self._refs:
            self._refs[home.owner] = Ref("arena", 0, self.arena.take(home.layout.size * item))
        ref = self._refs[home.owner]
        return replace(ref, offset=ref.offset + home.offset * item)

    def place(self, step: Step, unit: Unit) -> dict[Tensor, Ref]:
        kernel = unit.source.kernel
        pairs = zip((*kernel.operands, kernel.output), (*step.operands, step.output), strict=True)
        refs = {tensor: self._ref(value) for tensor, value in pairs if value.data is None}
        temporary = {
            tensor: self.arena.take(size) for tensor, size in unit.source.temporary.items()
        }
        self._temporary = list(temporary.values())
        return refs | {tensor: Ref("arena", 0, offset) for tensor, offset in temporary.items()}

    def release(self, step_number: int) -> None:
        dying = [self._refs[owner].offset for owner in self._dying.get(step_number, ())]
        for offset in self._temporary + dying:
            self.arena.release(offset)


class _Weights:
    """Lays weights out in the order of use, so that a prefetch runs on into the next layer's."""

    def __init__(self) -> None:
        self.size = 0
        self._plain: dict[Value, int] = {}
        self._packed: dict[Any, dict[Tensor, int]] = {}
        self._jobs: list[tuple[Step, Unit, dict[Tensor, int]]] = []

    def _take(self, size: int) -> int:
        offset, self.size = self.size, self.size + aligned(size)
        return offset

    def place(self, step: Step, unit: Unit) -> dict[Tensor, Ref]:
        operands = dict(zip(unit.source.kernel.operands, step.operands, strict=True))
        offsets, running, preparing = {}, unit.buffers(False), unit.buffers(True)
        for tensor, value in operands.items():
            if value.data is not None and tensor in running:
                if value not in self._plain:
                    self._plain[value] = self._take(value.data.nbytes)
                offsets[tensor] = self._plain[value]
        # Layers that share their weights share the packed form too.
        key = step.task, tuple(value for tensor, value in operands.items() if tensor in preparing)
        if key not in self._packed:
            self._packed[key] = {t: self._take(size) for t, size in unit.source.packed.items()}
            self._jobs.append((step, unit, self._packed[key]))
        return {t: Ref("weights", 0, at) for t, at in (offsets | self._packed[key]).items()}

    def fill(self, threads: int) -> NDArray[np.uint8]:
        memory = allocate_weights(self.size)
        for value, offset in self._plain.items():
            assert value.data is not None
            place = memory[offset : offset + value.data.nbytes]
            place.view(value.dtype).reshape(value.shape)[...] = value.data
        for step, unit, offsets in self._jobs:
            sizes = unit.source.packed
            if sizes:
                _prepare(
                    step,
                    unit,
                    {t: memory[at : at + sizes[t]] for t, at in offsets.items()},
                    threads,
                )
        return memory


def _prepare(
    step: Step, unit: Unit, packed: Mapping[Tensor, NDArray[np.uint8]], threads: int
) -> None:
    """Runs the unit's prepare functions, from the model's constants into `packed`."""
    needed = unit.buffers(True)
    given = {
        tensor: np.require(value.data, requirements=["C", "A"])
        for tensor, value in zip(unit.source.kernel.operands, step.operands, strict=True)
        if tensor in needed and value.data is not None
    }
    refs = {tensor: Ref("input", number) for number, tensor in enumerate(given)}
    refs |= {tensor: Ref("output", number) for number, tensor in enumerate(packed)}
    inputs, outputs = (
        tuple(TensorInfo(t.name, array.shape, array.dtype.name) for t, array in arrays.items())
        for arrays in (given, packed)
    )
    plan = Plan(inputs, outputs, tuple(unit.calls(refs, True)), 0, 0, unit.source.scratch_bytes)
    with Runner(Program(plan, unit.code.blob), threads) as runner:
        runner.run(list(given.values()), list(packed.values()))

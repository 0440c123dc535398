"""Divides a graph into steps, and gives each value a place and a layout."""

from collections.abc import Collection
from dataclasses import dataclass, field
from math import prod

from strop.graph.fuse import form_regions
from strop.graph.layouts import can_block, channel_blocks, preferred_order
from strop.graph.model import Graph, Node, Value, make_node
from strop.graph.ops import strassen
from strop.graph.region import describe_region
from strop.graph.task import Task
from strop.kernel.index import as_index
from strop.kernel.layout import Layout, in_order
from strop.kernel.stage import ITEM_BYTES

_SPARE_SHARE, _SPARE_BYTES = 0.4, 64 << 20


@dataclass(frozen=True)
class Home:
    """A value's place: `offset` elements into the buffer of `owner`, which is usually itself."""

    owner: Value
    layout: Layout
    offset: int = 0


@dataclass(frozen=True)
class Step:
    task: Task
    operands: tuple[Value, ...]
    output: Value
    layers: tuple[str, ...]


@dataclass
class Partition:
    graph: Graph
    steps: list[Step] = field(default_factory=list)
    tasks: list[Task] = field(default_factory=list)
    homes: dict[Value, Home] = field(default_factory=dict)
    blockable: list[int] = field(default_factory=list)  # steps whose output could be in blocks

    @property
    def weight_bytes(self) -> int:
        constants = {v for step in self.steps for v in step.operands if v.data is not None}
        return sum(prod(value.shape) * ITEM_BYTES[value.dtype] for value in constants)


def _with_copies(graph: Graph) -> Graph:
    """The graph with a copy wherever one value would have to live in two places.

    Each output and each part of a concatenation is then the result of a node of its own.
    """
    free = set(graph.producers())
    nodes: list[Node] = []

    def claim(value: Value, layers: tuple[str, ...], into: list[Node]) -> Value:
        if 0 in value.shape:  # an empty output, which needs no writing
            return Value(value.shape, value.dtype)
        if value in free:
            free.remove(value)
            return value
        into.append(make_node("identity", [value], layers))
        return into[-1].output

    last: list[Node] = []
    outputs = {name: claim(value, (name,), last) for name, value in graph.outputs.items()}
    for node in graph.nodes:
        if node.op == "concat":
            parts = tuple(claim(value, node.layers, nodes) for value in node.inputs)
            node = Node(node.op, parts, node.attrs, node.output, node.layers)
        nodes.append(node)
    return Graph(graph.inputs, outputs, nodes + last)


def _windows(graph: Graph) -> dict[Value, tuple[Value, tuple[int, ...]]]:
    """For each part of a concatenation: the outermost whole, and where in it the part starts."""
    windows: dict[Value, tuple[Value, tuple[int, ...]]] = {}
    for node in reversed(graph.nodes):
        if node.op == "concat":
            origin = (0,) * len(node.output.shape)
            owner, start = windows.get(node.output, (node.output, origin))
            axis = node.attrs["axis"]
            for part in node.inputs:
                windows[part] = owner, start
                start = (*start[:axis], start[axis] + part.shape[axis], *start[axis + 1 :])
    return windows


def partition(graph: Graph, blocked: Collection[int] = ()) -> Partition:
    """The steps numbered in `blocked` write channels in blocks, if they can. Nothing else about
    the steps depends on it."""
    graph = _with_copies(graph)
    result = Partition(graph)
    windows = _windows(graph)
    buffers = {
        v: Layout.row_major(v.shape) for v in (*graph.inputs.values(), *graph.outputs.values())
    }

    def home(value: Value) -> Home:
        if value not in result.homes:
            owner, start = windows.get(value, (value, (0,) * len(value.shape)))
            layout = buffers[owner] if value.data is None else Layout.row_major(value.shape)
            offset = layout.offset([as_index(at) for at in start]).offset
            result.homes[value] = Home(owner, layout, offset)
        return result.homes[value]

    computing = Graph(graph.inputs, graph.outputs, [n for n in graph.nodes if n.op != "concat"])
    regions = form_regions(computing, {*graph.outputs.values(), *windows})
    grouped = {node for chain in regions for group in chain for node in group.members}
    views = {node.output: node for node in computing.nodes if node not in grouped}
    tasks: dict[str, Task] = {}
    unblocked: dict[Value, Layout] = {}
    for chain in regions:
        region, operands, nodes = describe_region(chain, views)
        output = chain[-1].sink.output
        layouts = tuple(home(value).layout for value in operands)
        owner = windows[output][0] if output in windows else output
        if owner not in buffers:
            order = preferred_order(region, [unblocked.get(v) or home(v).layout for v in operands])
            buffers[owner] = Layout.staggered(in_order(order), owner.shape)
            if owner is output and can_block(order, owner.shape):
                result.blockable.append(len(result.steps))
                if len(result.steps) in blocked:
                    unblocked[owner] = buffers[owner]
                    buffers[owner] = channel_blocks(owner.shape)
        layouts += (home(output).layout,)
        identity = repr((region, layouts))  # as text, which tells -0.0 from 0.0
        if identity not in tasks:
            tasks[identity] = Task(region, layouts)
        tasks[identity].count += 1
        layers = tuple(
            dict.fromkeys(name for node in nodes if node in grouped for name in node.layers)
        )
        result.steps.append(Step(tasks[identity], tuple(operands), output, layers))
    result.tasks = list(tasks.values())
    _ration_memory(result)
    return result


def _ration_memory(parts: Partition) -> None:
    """Strassen saves a few percent: not worth 3/4 more memory all through a large model."""

    def growth(task: Task) -> float:
        weights = sum(prod(operand.shape) for operand in task.operands if operand.constant)
        return strassen.GROWTH * 4 * weights * task.count

    spare = _SPARE_SHARE * parts.weight_bytes + _SPARE_BYTES
    eligible = [task for task in parts.tasks if strassen.NAME in task.algorithms]
    for task in sorted(eligible, key=growth, reverse=True):
        task.may_grow = growth(task) <= spare
        spare -= growth(task) * task.may_grow

"""The space of contractions: convolutions, matrix products, and both halves of attention.

One operand is broadcast from `rows`. The other, usually packed weights, fills the lanes along
`column`. A register tile is m rows by n vectors.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from math import prod

from strop.kernel.expr import Load, Op
from strop.kernel.index import Axis, as_index
from strop.kernel.layout import Splits, in_order
from strop.kernel.stage import Stage, Tensor
from strop.schedule.model import PARALLEL, UNROLLED, VECTOR, Loop
from strop.schedule.spaces.access import contiguous_axis, reached_indices
from strop.schedule.spaces.draft import (
    Draft,
    Site,
    ceil_div,
    even_block,
    nearest_first,
    parallel_loops,
)
from strop.schedule.spaces.general import pieces
from strop.target.cpu import Target

FMA_PIPES, FMA_LATENCY = 2, 4
MOST_ROWS = 14  # each may need an address register


@dataclass(frozen=True)
class Contraction:
    left: Load
    right: Load
    batch: tuple[Axis, ...]
    rows: tuple[Axis, ...]
    column: Axis
    taps: tuple[Axis, ...]
    depth: Axis


def as_contraction(stage: Stage) -> Contraction | None:
    reduction = stage.reduction
    product = reduction.children[0] if reduction and reduction.name == "add" else None
    if not (reduction and reduction.over and isinstance(product, Op) and product.name == "mul"):
        return None
    left, right = product.children
    if not (isinstance(left, Load) and isinstance(right, Load) and right.tensor.stage):
        return None
    if not stage.axes or stage.axes[-1] not in right.axes - left.axes:
        return None
    *others, column = stage.axes
    batch = tuple(axis for axis in others if axis in right.axes)
    rows = tuple(axis for axis in others if axis not in right.axes and axis.extent > 1)
    return Contraction(left, right, batch, rows, column, reduction.over[:-1], reduction.over[-1])


def tile_cycles(target: Target, rows: int, columns: int, tile: tuple[int, int]) -> float:
    """An estimate for one step of the sum, over `rows` by `columns` results."""
    total = 0.0
    for m, m_count in pieces(rows, tile[0]):
        for n, n_count in pieces(ceil_div(columns, target.lanes), tile[1]):
            busy = max(m * n / FMA_PIPES, (m + n) / 2, FMA_LATENCY)
            # Loads are never quite free, and vectors come from further away than broadcasts.
            total += m_count * n_count * (busy + 0.06 * m + 0.1 * n + 0.1)
    return total


@cache
def register_tiles(target: Target, rows: int, columns: int, whole: bool) -> list[tuple[int, int]]:
    """Tiles that fit the registers, best first. Unless `whole`, the columns are one block of many,
    which the tiles must divide."""
    vectors = ceil_div(columns, target.lanes)
    room = target.registers - (1 if target.fma else 2)
    fitting = [
        (m, n)
        for m in range(1, min(rows, MOST_ROWS) + 1)
        for n in range(1, min(vectors, 8) + 1)
        if m * n + min(m, n) <= room and (whole or vectors % n == 0)
    ]
    costs = {tile: tile_cycles(target, rows, columns, tile) for tile in fitting}
    fitting.sort(key=costs.__getitem__)
    return [tile for tile in fitting[:7] if costs[tile] < 1.35 * costs[fitting[0]]]


def contraction_loops(
    draft: Draft, tensor: Tensor, parts: Contraction, site: Site, copies: Site
) -> tuple[list[Loop], bool, Site]:
    """The loops, whether to prefetch, and the site of the copies that are left to place."""
    return _Space(draft, tensor, parts, site).loops(copies)


class _Space:
    def __init__(self, draft: Draft, tensor: Tensor, parts: Contraction, site: Site) -> None:
        self.draft, self.target, self.tensor = draft, draft.target, tensor
        self.parts, self.site = parts, site
        self.extents = draft.extents(tensor, site)
        self.column, self.depth = parts.column.name, parts.depth.name
        self.row_names = [axis.name for axis in parts.rows]
        self.rows = prod(self.extents[name] for name in self.row_names)
        self.columns = self.extents[self.column]
        self.taps = prod(axis.extent for axis in parts.taps)
        self.terms = self.taps * parts.depth.extent

    def name(self, question: str) -> str:
        return f"{self.tensor.name}.{question}"

    def loops(self, copies: Site) -> tuple[list[Loop], bool, Site]:
        draft, parts = self.draft, self.parts
        is_whole = self.columns == parts.column.extent
        tiles = register_tiles(self.target, self.rows, self.columns, is_whole)
        m, n = draft.tiles.get(self.tensor) or draft.ask(self.name("tile"), tiles)
        width = n * self.target.lanes
        row = ".".join(self.row_names)

        # Few weights stay in cache while rows stream past. Many are the ones to stream.
        is_small = self.terms * self.columns * 4 <= self.target.l1_bytes
        orders = ("rows", "columns") if is_small else ("columns", "rows")
        order = (
            draft.ask(self.name("order"), orders)
            if self.rows > m and self.columns > width
            else orders[0]
        )
        chunk = self._depth_chunk(width, m) if order == "columns" else parts.depth.extent

        is_copied = self._place_left()
        batch = [Loop(axis.name) for axis in parts.batch if axis.extent > 1]
        outer = batch
        if self.site.is_free:
            outer, is_banded = self._blocks(m, width, chunk, order, is_copied)
            if is_banded:
                copies = Site(self.tensor, sum(loop.role == PARALLEL for loop in outer))
        outer += [Loop(self.depth, chunk)] * (chunk < parts.depth.extent)
        steps = [Loop(self.column, width), *([Loop(row, m)] if row else [])]
        outer += steps if order == "columns" else steps[::-1]
        unrolled = [*([Loop(row, 1, UNROLLED)] if row else []), Loop(self.column, 1, VECTOR)]
        # The shorter side of the tile is the one held in registers.
        loops = [*outer, *self._summing(chunk, m * n), *(unrolled if n <= m else unrolled[::-1])]
        self._place_right(loops, m)
        is_streamed = parts.right.tensor.constant and (not is_small or len(batch) > 0)
        prefetch = is_streamed and draft.ask(self.name("prefetch"), (True, False))
        return loops, prefetch, copies

    def _depth_chunk(self, width: int, m: int) -> int:
        """A chunk of the sum whose panel of weights stays in the first-level cache."""
        depth = self.parts.depth.extent
        stage = self.draft.kernel.stages[self.tensor]
        if self.rows <= m or stage.limits or self.tensor.dtype != "float32":
            return depth
        wanted = self.target.l1_bytes * 0.6 / (4 * width * self.taps)
        even = [even_block(depth, parts, 4) for parts in range(2, 65)]
        exact = [chunk for chunk in even if depth % chunk == 0]
        chunks = [c for c in exact or even if c * self.taps >= 96 and c < depth]
        options = nearest_first([depth, *chunks], wanted, 3)
        return self.draft.ask(self.name("chunk"), [*options, depth])

    def _summing(self, chunk: int, tile_size: int) -> list[Loop]:
        taps = [Loop(axis.name) for axis in self.parts.taps if axis.extent > 1]
        if chunk <= 8 and taps:
            # A first layer has too few channels to loop over, so a row of taps is the body.
            row_of_taps = self.extents[taps[-1].axis]
            last = taps[-1]._replace(role=UNROLLED)
            if row_of_taps <= 7 and self.draft.ask(self.name("taps"), (True, False)):
                return [*taps[:-1], Loop(self.depth), last]
            return [*taps, Loop(self.depth, 1, UNROLLED)]
        unroll = self.draft.ask(self.name("unroll"), (4, 2) if tile_size <= 16 else (2, 4))
        return [*taps, Loop(self.depth, unroll), Loop(self.depth, 1, UNROLLED)]

    def _blocks(
        self, m: int, width: int, chunk: int, order: str, is_copied: bool
    ) -> tuple[list[Loop], bool]:
        """Parallel loops whose blocks also fit the second-level cache, and whether the rows are
        cut into bands of an image, so that each task can copy its own."""
        draft, half = self.draft, self.target.l2_bytes / 2
        batch = [(axis.name, axis.extent, 1) for axis in self.parts.batch if axis.extent > 1]
        tasks = draft.task_count(self.tensor)
        loops = parallel_loops(batch, tasks)
        tasks = ceil_div(tasks, prod(extent for _, extent, _ in batch))
        tiles, panels = ceil_div(self.rows, m), ceil_div(self.columns, width)

        # Each thread reads all of the operand that is not split, so split the larger one.
        splits = ["rows", "columns"] if self.rows > self.columns else ["columns", "rows"]
        splits.sort(key=lambda side: (tiles if side == "rows" else panels) < tasks)
        split = draft.ask(self.name("split"), splits) if tasks > 1 else splits[0]
        row_parts, column_parts = (tasks, 1) if split == "rows" else (1, tasks)
        if order == "columns":
            fitting = ceil_div(self.rows * chunk * 4, int(half))
            more = [
                max(row_parts, fitting),
                max(row_parts, fitting // 2),
                max(row_parts, fitting) * 2,
            ]
            row_parts = draft.ask(self.name("row_blocks"), [min(p, tiles) for p in more])
            if chunk < self.parts.depth.extent:
                fitting = ceil_div(int(self.rows / row_parts * self.columns * 8), int(half))
                more = [max(column_parts, fitting), max(column_parts, fitting // 2), column_parts]
                column_parts = draft.ask(self.name("column_blocks"), [min(p, panels) for p in more])

        is_banded = is_copied and bool(self.row_names) and self._wants_bands(split)
        if is_banded:
            image_bytes = self.parts.left.tensor.size * 4
            row_parts = max(row_parts, ceil_div(image_bytes, int(half)))
            rows = parallel_loops(
                [(name, self.extents[name], 1) for name in self.row_names], row_parts
            )
        else:
            rows = parallel_loops([(".".join(self.row_names), self.rows, m)], row_parts)
        columns = parallel_loops([(self.column, self.columns, width)], column_parts)
        loops += rows + columns if split == "rows" else columns + rows
        return loops + [Loop(name) for name, _, _ in batch], is_banded

    def _wants_bands(self, split: str) -> bool:
        options = (True, False) if split == "rows" else (False, True)
        return self.draft.ask(self.name("bands"), options)

    def _place_left(self) -> bool:
        """Inlines the broadcast operand's copy, unless the inner loop would test or divide."""
        draft, left = self.draft, self.parts.left
        source = left.tensor
        if source.stage is None or not source.stage.is_copy or source in draft.entries:
            return False
        draft.inline(source)
        offsets = reached_indices(draft, left)
        is_even = all(offset.stride(self.parts.depth) is not None for offset in offsets)
        if is_even and source.border is None:
            return False
        del draft.entries[source]
        along = contiguous_axis(draft, source)
        if along and source.stage.dims and self.parts.depth.extent < self.target.lanes:
            # Too few channels to fill a vector: the copy keeps the planes that it finds.
            dims = source.stage.dims
            axes = sorted(dims, key=lambda axis: (axis == along, dims[axis]))
            draft.storage[source] = in_order([dims[axis] for axis in axes])
        return not source.constant

    def _place_right(self, loops: Sequence[Loop], m: int) -> None:
        """Packs the vector operand in the order in which the loops visit it."""
        draft, right = self.draft, self.parts.right
        source = right.tensor
        if not source.constant:
            draft.inline(source)
            is_dense = all(o.stride(self.parts.column) == 1 for o in reached_indices(draft, right))
            options = (False, True) if self.rows <= m and not self.site.extents else (True, False)
            if is_dense and not draft.ask(self.name("pack"), options):
                return
            del draft.entries[source]
        enclosing = [Loop(self.column, self.columns)]
        draft.storage[source] = _splits(right, [*enclosing, *loops])


def _splits(read: Load, loops: Sequence[Loop]) -> Splits:
    dims = {axis.name: read.at.index(as_index(axis)) for axis in read.axes}
    shape = read.tensor.shape
    steps = [(dims[loop.axis], loop.tile) for loop in loops if loop.axis in dims]
    steps = [(dim, step) for dim, step in steps if step < shape[dim]]
    # A split matters only if another dimension comes before the next split of its own.
    splits = [(dim, 1) for dim in range(len(shape)) if all(dim != other for other, _ in steps)]
    for number, (dim, step) in enumerate(steps):
        is_repeated = number + 1 < len(steps) and steps[number + 1][0] == dim
        if not is_repeated and (dim, step) not in splits:
            splits.append((dim, step))
    return tuple(splits)

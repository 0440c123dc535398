"""Plans one arena in which buffers share memory whenever their lifetimes allow."""

from bisect import bisect_left, insort

from strop.kernel.layout import aligned


class Arena:
    """First fit in running order. The lowest gap is also the one most likely to be in cache."""

    def __init__(self) -> None:
        self.size = 0
        self._taken: list[tuple[int, int]] = []

    def take(self, size: int) -> int:
        size, offset = aligned(max(size, 1)), 0
        for start, stop in self._taken:
            if start - offset >= size:
                break
            offset = stop
        insort(self._taken, (offset, offset + size))
        self.size = max(self.size, offset + size)
        return offset

    def release(self, offset: int) -> None:
        del self._taken[bisect_left(self._taken, (offset, 0))]

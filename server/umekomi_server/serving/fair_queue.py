"""A queue that is shared fairly among flows, such as callers, by start-time fair queueing (Goyal et al., 1996).

Each flow has a start time on a virtual clock, which grows by the cost of each item that it is served. The flow with the
earliest goes next. A flow that has just arrived starts at the present time, and so goes ahead of busy ones.
"""

from __future__ import annotations

import heapq
import itertools
from collections import deque
from collections.abc import Hashable
from typing import Generic, Protocol, TypeVar


class Item(Protocol):
    cost: int
    is_done: bool  # Such an item is skipped, and costs its flow nothing.


T = TypeVar("T", bound=Item)


class FairQueue(Generic[T]):
    def __init__(self) -> None:
        self._flows: dict[Hashable, deque[T]] = {}
        # For each flow: its start time; to break ties, its next item's cost and its order of arrival; and the flow.
        self._heap: list[tuple[float, int, int, Hashable]] = []
        self._clock = 0.0
        self._arrival_order = itertools.count()

    def __contains__(self, flow: Hashable) -> bool:
        return flow in self._flows

    def push(self, flow: Hashable, item: T, at_front: bool = False) -> None:
        items = self._flows.get(flow)
        if items is None:
            self._flows[flow] = deque([item])
            heapq.heappush(self._heap, (self._clock, item.cost, next(self._arrival_order), flow))
        elif at_front:
            items.appendleft(item)
        else:
            items.append(item)

    def peek(self) -> T | None:
        while self._heap:
            flow = self._heap[0][3]
            items = self._flows[flow]
            while items and items[0].is_done:
                items.popleft()
            if items:
                return items[0]
            heapq.heappop(self._heap)
            del self._flows[flow]
        return None

    def pop(self) -> T:
        """Take the item that `peek` has just returned."""
        start_time, _, _, flow = heapq.heappop(self._heap)
        items = self._flows[flow]
        item = items.popleft()
        if start_time > self._clock:
            self._clock = start_time
        if items:
            heapq.heappush(self._heap, (start_time + item.cost, items[0].cost, next(self._arrival_order), flow))
        else:
            # An empty flow is forgotten, and its start time with it. So its cost goes to the clock instead. Otherwise
            # the clock would stand still, and an endless stream of new flows would starve the others.
            del self._flows[flow]
            self._clock += item.cost / (len(self._heap) or 1)
        return item

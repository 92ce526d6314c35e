"""Start-time fair queueing: flows share by cost, and one that has just arrived goes first."""

from __future__ import annotations

import heapq
import itertools
from collections import deque
from collections.abc import Hashable
from typing import Generic, Protocol, TypeVar


class Item(Protocol):
    cost: int
    done: bool  # it is no longer wanted, and is passed over free of charge


T = TypeVar("T", bound=Item)


class FairQueue(Generic[T]):
    def __init__(self) -> None:
        self._flows: dict[Hashable, deque[T]] = {}
        # For each flow: the clock at which its turn comes, and for ties its next cost and its age.
        self._turns: list[tuple[float, int, int, Hashable]] = []
        self._clock = 0.0
        self._ages = itertools.count()

    def __contains__(self, flow: Hashable) -> bool:
        return flow in self._flows

    def push(self, flow: Hashable, item: T, first: bool = False) -> None:
        items = self._flows.get(flow)
        if items is None:
            self._flows[flow] = deque([item])
            heapq.heappush(self._turns, (self._clock, item.cost, next(self._ages), flow))
        elif first:
            items.appendleft(item)
        else:
            items.append(item)

    def peek(self) -> T | None:
        while self._turns:
            flow = self._turns[0][3]
            items = self._flows[flow]
            while items and items[0].done:
                items.popleft()
            if items:
                return items[0]
            heapq.heappop(self._turns)
            del self._flows[flow]
        return None

    def pop(self) -> T:
        """The item that `peek` has just shown."""
        turn, _, _, flow = heapq.heappop(self._turns)
        items = self._flows[flow]
        item = items.popleft()
        if turn > self._clock:
            self._clock = turn
        if items:
            heapq.heappush(self._turns, (turn + item.cost, items[0].cost, next(self._ages), flow))
        else:
            # An empty flow is forgotten. The clock moves on instead, or a stream of newcomers would starve the rest.
            del self._flows[flow]
            self._clock += item.cost / (len(self._turns) or 1)
        return item

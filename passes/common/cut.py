"""The cheapest way to split things in two, where each link that spans both sides has a cost."""

import enum
import math
from collections import defaultdict, deque
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple


class Side(enum.Enum):
    """Members whose place is settled. Any other member may go to either side."""

    INSIDE = enum.auto()
    OUTSIDE = enum.auto()


class Link(NamedTuple):
    members: Sequence[Hashable]
    cost: int


_Capacities = dict[Hashable, dict[Hashable, float]]


def cheapest_inside(links: Iterable[Link]) -> set[Hashable]:
    """The smallest set of members to put inside, of those that cost least: a minimum cut."""
    spare = _network(links)
    while Side.OUTSIDE in (came_from := _reachable(spare)):
        path = []
        head: Hashable = Side.OUTSIDE
        while head is not Side.INSIDE:
            path.append((came_from[head], head))
            head = came_from[head]
        flow = min(spare[tail][head] for tail, head in path)
        for tail, head in path:
            spare[tail][head] -= flow
            spare[head][tail] = spare[head].get(tail, 0) + flow
    return set(came_from)


def _network(links: Iterable[Link]) -> _Capacities:
    """Each link is one arc of its cost, through which any of its members reaches any other."""
    capacities: _Capacities = defaultdict(dict)
    for link in links:
        entrance, exit_ = object(), object()
        capacities[entrance][exit_] = link.cost
        for member in link.members:
            capacities[member][entrance] = capacities[exit_][member] = math.inf
    return capacities


def _reachable(spare: _Capacities) -> dict[Hashable, Hashable]:
    came_from: dict[Hashable, Hashable] = {Side.INSIDE: Side.INSIDE}
    waiting: deque[Hashable] = deque(came_from)
    while waiting and Side.OUTSIDE not in came_from:
        tail = waiting.popleft()
        for head, capacity in spare[tail].items():
            if capacity and head not in came_from:
                came_from[head] = tail
                waiting.append(head)
    return came_from

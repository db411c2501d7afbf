"""Finds decoding rows whose prompts begin alike, so that attention can read that beginning once for all of them.

Equal digests mean equal keys and values, so one row's blocks can stand in for another's even if each has its own.
"""

from bisect import bisect_left
from collections import defaultdict
from typing import NamedTuple

import numpy as np

from paceline.cache_groups import blocks_for
from paceline.protocol import Prefixes
from paceline.scheduler.slots import Slots

SHORTEST_PREFIX = 128  # tokens
LEAST_SAVING = 16384  # tokens that a step no longer reads; fewer do not pay for one more kernel in each layer
_ROWS_A_READ = 8  # about so many rows fit into one tile of queries
_LEAST_GROWTH = 1.25  # of a prefix within a prefix, which bounds the depth of the search


class _Group(NamedTuple):
    num_blocks: int
    slots: list[int]

    @property
    def saved_blocks(self) -> int:
        return self.num_blocks * (len(self.slots) - blocks_for(len(self.slots), _ROWS_A_READ))


class PrefixFinder:
    """A row is in one group at most. The search is repeated only when the decoding requests change."""

    def __init__(self, slots: Slots, block_size: int) -> None:
        self._table = slots
        self._block_size = block_size
        self._searched = b""
        self._by_slot: Prefixes | None = None

    def find(self, decoding: np.ndarray) -> Prefixes | None:
        """By slot, or None if too little is shared."""
        if (key := decoding.tobytes() + self._table.tenancies[decoding].tobytes()) != self._searched:
            self._searched, self._by_slot = key, self._search(decoding.tolist())
        return self._by_slot

    def _search(self, slots: list[int]) -> Prefixes | None:
        digests = {slot: self._table.states[slot].digests for slot in slots}
        groups = _groups(digests, blocks_for(SHORTEST_PREFIX, self._block_size))
        if sum(group.saved_blocks for group in groups) * self._block_size < LEAST_SAVING:
            return None
        ids, lengths = np.zeros((2, len(self._table.tenancies)), np.int32)
        for number, group in enumerate(groups, start=1):
            ids[group.slots], lengths[group.slots] = number, group.num_blocks * self._block_size
        return Prefixes(ids, lengths)


def _groups(digests: dict[int, list[bytes]], least_blocks: int) -> list[_Group]:
    """Rows that share more among themselves than with the others form a group of their own, if that saves more."""
    families: defaultdict[bytes, dict[int, list[bytes]]] = defaultdict(dict)
    for slot, own in digests.items():
        if len(own) >= least_blocks:
            families[own[least_blocks - 1]][slot] = own
    groups = []
    for family in (each for each in families.values() if len(each) > 1):
        common = _common_blocks(list(family.values()))
        for inner in _groups(family, int(common * _LEAST_GROWTH) + 1):
            if inner.saved_blocks > common * len(inner.slots) * (1 - 1 / _ROWS_A_READ):
                groups.append(inner)
                for slot in inner.slots:
                    del family[slot]
        if len(family) > 1:
            groups.append(_Group(_common_blocks(list(family.values())), list(family)))
    return groups


def _common_blocks(chains: list[list[bytes]]) -> int:
    """A digest covers all blocks up to its own, so two chains that differ once differ from there on."""
    first, count = chains[0], min(map(len, chains))
    for other in chains:
        if other[count - 1] != first[count - 1]:
            count = bisect_left(range(count), True, key=lambda index: other[index] != first[index])
    return count

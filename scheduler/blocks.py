"""The KV cache's blocks: who holds them, and which of them can be found again by their contents."""

import hashlib
from collections import OrderedDict
from collections.abc import Iterable

import numpy as np


class BlockPool:
    """A block is held, cached (unheld but findable, evicted oldest first) or blank."""

    def __init__(self, num_blocks: int) -> None:
        self.num_blocks = num_blocks
        self._blank = list(reversed(range(num_blocks)))
        self._cached: OrderedDict[int, None] = OrderedDict()
        self._holders = [0] * num_blocks
        self._block_of: dict[bytes, int] = {}
        self._digest_of: dict[int, bytes] = {}

    @property
    def num_free(self) -> int:
        return len(self._blank) + len(self._cached)

    def allocate(self, count: int) -> list[int]:
        split = max(len(self._blank) - count, 0)
        blocks = self._blank[split:][::-1]
        del self._blank[split:]
        for _ in range(count - len(blocks)):
            block, _ = self._cached.popitem(last=False)
            del self._block_of[self._digest_of.pop(block)]
            blocks.append(block)
        for block in blocks:
            self._holders[block] = 1
        return blocks

    def find(self, digests: Iterable[bytes]) -> list[int]:
        """The blocks of the longest known prefix."""
        blocks = []
        for digest in digests:
            if (block := self._block_of.get(digest)) is None:
                break
            blocks.append(block)
        return blocks

    def count_unheld(self, blocks: list[int]) -> int:
        return sum(block in self._cached for block in blocks)

    def hold(self, blocks: list[int]) -> None:
        for block in blocks:
            self._cached.pop(block, None)
            self._holders[block] += 1

    def publish(self, blocks: list[int], digests: list[bytes]) -> None:
        """Makes full blocks findable. Of two with the same contents, the first stays."""
        for block, digest in zip(blocks, digests, strict=True):
            if digest not in self._block_of:
                self._block_of[digest] = block
                self._digest_of[block] = digest

    def release(self, blocks: list[int]) -> None:
        # Last block first: a prefix is useless without its beginning, so that is evicted last.
        for block in reversed(blocks):
            self._holders[block] -= 1
            if self._holders[block] == 0:
                if block in self._digest_of:
                    self._cached[block] = None
                else:
                    self._blank.append(block)


def extend_digests(digests: list[bytes], tokens: np.ndarray, block_size: int, salt: str | None) -> None:
    """Appends a digest for each full block of `tokens` that has none. Each one covers all tokens before it too."""
    previous = digests[-1] if digests else hashlib.sha256(repr(salt).encode()).digest()
    data, width = tokens[len(digests) * block_size :].tobytes(), block_size * tokens.itemsize
    for start in range(0, len(data) - width + 1, width):
        previous = hashlib.sha256(previous + data[start : start + width]).digest()
        digests.append(previous)

"""Which sample of one source stands at each position of each pass. Nothing here does I/O.

The samples are dealt once, by the seed, to lanes of equal length, and position `p` is in the lane
that `p`'s lowest bits name when they are reversed. So any run of positions is spread evenly over
the lanes, and ranks that divide a batch by lane keep reading the same blocks. Each pass shuffles
within the lanes, so a node finds its blocks cached in the next.

Saved states depend on every number here. A change needs a new `VERSION`, with the old order kept
for old states. That is also why the hashes are our own: NumPy's streams may change.
"""

import hashlib
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from safeclient._shards.formats.base import Integers
from safeclient._util.lru import LRUCache

VERSION = 1
MOST_LANES = 1024
MOST_BLOCKS = 2**24 - MOST_LANES

_Words = NDArray[np.uint64]
_REVERSED: Integers = np.array([int(f"{slot:010b}"[::-1], 2) for slot in range(MOST_LANES)])
_ROUNDS = 6
_MIB = 2**20
_OPEN_SHARE, _LEAST_OPEN, _MOST_OPEN = 1 / 64, 32 * _MIB, 1024 * _MIB  # of a source's bytes
_MOST_OPEN_IN_LARGE_BLOCKS = 2048 * _MIB
_FEWEST_LANES, _FEW_LANES, _USUAL_LANES = 4, 32, 128
_MOST_LANES_OF_SAMPLES, _SHORTEST_LANE_OF_SAMPLES = 64, 1024


def key_of(*parts: object) -> int:
    """64 bits that depend on these integers and words."""
    text = " ".join(map(str, parts))
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little")


def place_among_lanes(positions: Integers) -> Integers:
    """From 0 to `MOST_LANES`. Sorting by it sorts by lane, however many lanes a source has."""
    return _REVERSED.take(positions % MOST_LANES)


class Order:
    """The samples as they are stored."""

    lanes = 1

    def __init__(self, count: int) -> None:
        self.count = count

    def at(self, number: int, positions: Integers) -> Integers:
        """The indices at these positions of the pass with this number."""
        return positions


class _Lanes(Order):
    def __init__(self, count: int, lanes: int, seed: int) -> None:
        super().__init__(count)
        self.lanes, self._seed = lanes, seed
        # Reversing bits twice changes nothing, so this also gives each lane's first position.
        self._lane_at = _REVERSED[:lanes] // (MOST_LANES // lanes)
        self._lengths = count // lanes + (self._lane_at < count % lanes)
        self._starts = np.cumsum(self._lengths) - self._lengths

    def _locate(self, positions: Integers) -> tuple[Integers, Integers]:
        """Each position's lane, and how far into that lane it is."""
        return self._lane_at[positions % self.lanes], positions // self.lanes


class SampleShuffle(_Lanes):
    """For samples that can be read one by one."""

    def at(self, number: int, positions: Integers) -> Integers:
        lanes, steps = self._locate(positions)
        keys = _hashed(lanes, key_of(self._seed, "pass", number))
        places = self._starts[lanes] + _permuted(steps, self._lengths[lanes], keys)
        same_key = _hashed(np.zeros_like(places), key_of(self._seed, "deal"))
        return _permuted(places, np.full_like(places, self.count), same_key)


class _Pieces(NamedTuple):
    """Blocks, end to end through all lanes. One that spans two lanes is two pieces."""

    firsts: Integers  # the index of each one's first sample
    bounds: Integers  # where each one starts in the lanes, and where the last ends


class BlockShuffle(_Lanes):
    """Each lane reads one block at a time, in a shuffled order, and shuffles its samples."""

    def __init__(self, block_bounds: Integers, lanes: int, seed: int) -> None:
        super().__init__(int(block_bounds[-1]), lanes, seed)
        blocks = _Pieces(block_bounds[:-1], block_bounds)
        dealt = _shuffled(blocks, np.zeros(1, np.int64), key_of(seed, "deal"))
        self._pieces = _cut(dealt, self._starts)
        self._passes = LRUCache[_Pieces](2)

    def at(self, number: int, positions: Integers) -> Integers:
        key = key_of(self._seed, "pass", number)
        firsts, bounds = self._passes.get(
            number, lambda: _shuffled(self._pieces, self._starts, key)
        )
        lanes, steps = self._locate(positions)
        places = self._starts[lanes] + steps
        pieces = bounds.searchsorted(places, "right") - 1
        sizes, keys = bounds[pieces + 1] - bounds[pieces], _hashed(firsts[pieces], key)
        indices: Integers = firsts[pieces] + _permuted(places - bounds[pieces], sizes, keys)
        return indices


def shuffle_samples(count: int, seed: int) -> Order:
    lanes = min(count / _SHORTEST_LANE_OF_SAMPLES, _MOST_LANES_OF_SAMPLES)
    return SampleShuffle(count, _power_of_two(lanes), seed)


def shuffle_blocks(block_bounds: Integers, size: int, share: float, seed: int) -> Order:
    """`size` is the bytes of all blocks, and `share` is the source's part of the mix.

    More lanes mix better, and each keeps a block in the cache. So their number goes by the data,
    and never by the machine.
    """
    blocks, size = len(block_bounds) - 1, max(size, 1)
    open_bytes = max(min(size * _OPEN_SHARE, _MOST_OPEN * share), _LEAST_OPEN * share)
    if size <= open_bytes or blocks <= _FEWEST_LANES:
        return SampleShuffle(int(block_bounds[-1]), 1, seed)
    affordable = _MOST_OPEN_IN_LARGE_BLOCKS * share * blocks / size
    # Each lane begins within a block, which is then downloaded for two lanes.
    economical = max(blocks / 16, min(blocks / 8, _FEW_LANES))
    of_large_blocks = min(_USUAL_LANES * share, economical, affordable)
    lanes = max(open_bytes * blocks / size, of_large_blocks, _FEWEST_LANES)
    return BlockShuffle(block_bounds, _power_of_two(min(lanes, MOST_LANES)), seed)


def _power_of_two(about: float) -> int:
    """At most a third more, so that 63.9 blocks make 64 lanes."""
    return 1 << max(int(about * 4 / 3).bit_length() - 1, 0)


def _shuffled(pieces: _Pieces, lane_starts: Integers, key: int) -> _Pieces:
    """In a new order within each lane. It works in place, since there may be millions."""
    numbers = np.arange(len(pieces.firsts))
    # From the highest bit: 10 for the lane, 30 of a hash, and 24 for the piece.
    words = _hashed(numbers, key)
    words >>= np.uint64(34)
    words <<= np.uint64(24)
    words |= numbers.view(np.uint64)
    numbers = lane_starts.searchsorted(pieces.bounds[:-1], "right")
    numbers -= 1
    numbers <<= 54
    words |= numbers.view(np.uint64)
    words.sort()
    words &= np.uint64(2**24 - 1)
    numbers = words.view(np.int64)
    bounds = np.zeros_like(pieces.bounds)
    np.cumsum(np.diff(pieces.bounds)[numbers], out=bounds[1:])
    return _Pieces(pieces.firsts[numbers], bounds)


def _cut(pieces: _Pieces, places: Integers) -> _Pieces:
    firsts, bounds = pieces
    inside = bounds.searchsorted(places, "right") - 1
    is_new = bounds[inside] != places
    places, inside = places[is_new], inside[is_new]
    new_firsts = firsts[inside] + places - bounds[inside]
    return _Pieces(np.insert(firsts, inside + 1, new_firsts), np.insert(bounds, inside + 1, places))


def _hashed(values: Integers, key: int) -> _Words:
    return _mixed(values.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(key))


def _mixed(words: _Words) -> _Words:
    """SplitMix64's finaliser, in place."""
    words ^= words >> np.uint64(30)
    words *= np.uint64(0xBF58476D1CE4E5B9)
    words ^= words >> np.uint64(27)
    words *= np.uint64(0x94D049BB133111EB)
    words ^= words >> np.uint64(31)
    return words


def _permuted(values: Integers, counts: Integers, keys: _Words) -> Integers:
    """Each value's image under its key's permutation of `range(count)`.

    A Feistel cipher permutes the next power of two. It is applied again to what falls outside.
    """
    bits = np.maximum(np.frexp(counts - 1)[1], 2).astype(np.uint64)
    images, pending = values.copy(), np.arange(len(values))
    while len(pending):
        words = _enciphered(images[pending].view(np.uint64), bits[pending], keys[pending])
        images[pending] = words.view(np.int64)
        pending = pending[images[pending] >= counts[pending]]
    return images


def _enciphered(words: _Words, bits: _Words, keys: _Words) -> _Words:
    one, low_bits = np.uint64(1), bits >> np.uint64(1)
    low_mask, high_mask = (one << low_bits) - one, (one << (bits - low_bits)) - one
    high, low = words >> low_bits, words & low_mask
    for turn in range(_ROUNDS):
        # Adding, where the textbook has an exclusive or, also reaches the odd permutations.
        scrambled = _mixed(low + keys + np.uint64(turn << 40))
        high, low = low, (high + scrambled) & high_mask
        low_mask, high_mask = high_mask, low_mask
    images: _Words = high << low_bits | low
    return images

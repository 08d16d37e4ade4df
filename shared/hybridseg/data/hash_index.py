"""Nearest-neighbor search among perceptual hashes, by locality-sensitive hashing."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

HASH_BITS = 512
MAX_DISTANCE = 102  # The Hamming distance up to which two images are near-copies.
MAX_DISTANCE_RATIO = 0.4  # Its limit relative to the median distance between different images.
DUPLICATE_DISTANCE = 10  # Pairs this close do not count towards that median.
SAMPLE_SIZE = 64
MIN_KEY_BITS = 8
MISS_RATE = 0.01  # At MAX_DISTANCE. It is below one in a million at half of that.


class HashIndex:
    """Finds the hashes within ``MAX_DISTANCE`` of a query without comparing it with all.

    Each table indexes a hash by a random subset of its bits. Keys grow with the logarithm of
    the hash count, so a bucket holds about one unrelated hash.

    Where the indexed images resemble one another, as scans of one phantom or in one template
    do, a match must be closer in proportion.

    Args:
        hashes: hex hashes by name.
    """

    def __init__(self, hashes: Mapping[str, str]) -> None:
        self._names = list(hashes)
        self._hashes = _decode_hashes(hashes.values())
        self._max_distances = _compute_max_distances(self._hashes)
        key_bits = max(MIN_KEY_BITS, len(hashes).bit_length())
        collision_rate = (1 - MAX_DISTANCE / HASH_BITS) ** key_bits
        table_count = int(np.ceil(np.log(MISS_RATE) / np.log1p(-collision_rate)))
        self._bit_indices = np.random.RandomState(0).randint(0, HASH_BITS, (key_bits, table_count))
        keys = self._compute_keys(self._hashes).ravel()
        order = np.argsort(keys)
        self._sorted_keys, self._rows = keys[order], order // table_count

    def find_matches(self, queries: Sequence[str]) -> set[str]:
        """Return the names of the hashes that are near any of the hex hashes in ``queries``."""
        matches = set[str]()
        decoded = _decode_hashes(queries)
        for query, keys in zip(decoded, self._compute_keys(decoded), strict=True):
            rows = self._find_candidates(keys)
            distances = np.bitwise_count(self._hashes[rows] ^ query).sum(axis=1)
            matches.update(self._names[row] for row in rows[distances <= self._max_distances[rows]])
        return matches

    def _find_candidates(self, keys: NDArray) -> NDArray:
        starts = self._sorted_keys.searchsorted(keys)
        counts = self._sorted_keys.searchsorted(keys, "right") - starts
        offsets = np.repeat(starts - counts.cumsum() + counts, counts) + np.arange(counts.sum())
        return np.unique(self._rows[offsets])

    def _compute_keys(self, hashes: NDArray) -> NDArray:
        """Return a key for each hash and table, whose high bits are the table's index."""
        bits = np.unpackbits(hashes, axis=1)
        keys = np.tile(np.arange(self._bit_indices.shape[1], dtype=np.int64), (len(hashes), 1))
        for indices in self._bit_indices:
            keys = keys << 1 | bits[:, indices]
        return keys


def _compute_max_distances(hashes: NDArray) -> NDArray:
    """Return each hash's limit, from its distances to an evenly spaced sample of the others."""
    sample = hashes[:: 1 + len(hashes) // SAMPLE_SIZE]
    limits = np.full(len(hashes), MAX_DISTANCE)
    for row, value in enumerate(hashes):
        distances = np.bitwise_count(sample ^ value).sum(axis=1)
        if len(distances := distances[distances > DUPLICATE_DISTANCE]):
            limits[row] = min(MAX_DISTANCE, MAX_DISTANCE_RATIO * np.median(distances))
    return limits


def _decode_hashes(hashes: Iterable[str]) -> NDArray:
    return np.frombuffer(bytes.fromhex("".join(hashes)), np.uint8).reshape(-1, HASH_BITS // 8)

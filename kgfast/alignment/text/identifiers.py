"""Distinguishes serial numbers, which two sources share by coincidence, from keys such as ISBNs, which they do not.

Both tests count *near misses*: pairs of texts that differ in exactly one character. If texts are dense enough to be
equal by coincidence, near misses are much more frequent than equal texts.
"""

from collections import Counter
from collections.abc import Iterable, Iterator

_MAX_SAMPLE_SIZE = 5000
_MAX_MASKED_POSITIONS = 48  # counted from the end of a text
_MAX_SERIAL_LENGTH = 2 * _MAX_MASKED_POSITIONS
_MIN_SERIAL_NEAR_MISSES = 5  # per text
_MIN_SERIAL_NEAR_MISS_FRACTION = 0.6  # of the other texts; the threshold for small sets
_MIN_KEY_LENGTH = 5
_NEAR_MISSES_PER_COINCIDENCE = 9  # a digit has nine other values
_MIN_RATIO_TO_COINCIDENCE = 5


def _mask_characters(texts: Iterable[str]) -> Iterator[tuple[str, str]]:
    """Yields `(prefix, suffix)` around each character. Texts that differ only in that character yield equal tuples."""
    for text in texts:
        for position in range(max(len(text) - _MAX_MASKED_POSITIONS, 0), len(text)):
            yield text[:position], text[position + 1 :]


def _sample_texts(texts: set[str]) -> list[str]:
    """Returns the first texts in sorted order. Unlike a random sample, this keeps near misses together."""
    return sorted(texts)[:_MAX_SAMPLE_SIZE]


def are_serial_numbers(texts: set[str]) -> bool:
    """Returns whether `texts` are enumerated, like `Customer No. 7` or `aab`."""
    if len(texts) <= 2:
        return False
    sample = _sample_texts({text for text in texts if len(text) <= _MAX_SERIAL_LENGTH})
    near_miss_count = sum(count * (count - 1) for count in Counter(_mask_characters(sample)).values())
    min_near_misses_per_text = min(_MIN_SERIAL_NEAR_MISSES, _MIN_SERIAL_NEAR_MISS_FRACTION * (len(texts) - 1))
    return near_miss_count >= min_near_misses_per_text * min(len(texts), _MAX_SAMPLE_SIZE)


def are_shared_keys(codes: set[str], other_codes: set[str]) -> bool:
    """Returns whether many more of `codes` are in `other_codes` than coincidence explains."""
    shared_codes = codes & other_codes
    if not shared_codes:
        return False

    # Compare one range of both sorted sets, which starts at the first shared code.
    first_code = min(shared_codes)
    sample = _sample_texts({code for code in codes if code >= first_code})
    other_sample = (code for code in other_codes if first_code[:-1] <= code <= sample[-1])
    other_mask_counts = Counter(_mask_characters(other_sample))

    # Count the near misses at each position from the end. An equal code matches every mask, and is not a near miss.
    near_miss_counts = Counter[int]()
    for code in sample:
        for prefix, suffix in _mask_characters([code]):
            near_miss_counts[len(suffix)] += other_mask_counts[prefix, suffix] - (code in shared_codes)

    equal_count = sum(code in shared_codes and len(code) >= _MIN_KEY_LENGTH for code in sample)
    return equal_count > _MIN_RATIO_TO_COINCIDENCE * max(near_miss_counts.values()) / _NEAR_MISSES_PER_COINCIDENCE

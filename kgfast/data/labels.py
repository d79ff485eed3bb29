"""Triples that are marked true or false: read from a fourth column, or made by corrupting true ones."""

from typing import NamedTuple

import torch
from torch import Tensor

from kgfast.data.knowledge_graph import is_among
from kgfast.errors import InputError
from kgfast.io.rows import Rows
from kgfast.io.spelling import number_in, truth_of

_TRIES = 8


class Labelled(NamedTuple):
    triples: Tensor
    labels: Tensor  # bool

    def where(self, chosen: Tensor) -> "Labelled":
        return Labelled(self.triples[chosen], self.labels[chosen])

    def distinct(self) -> "Labelled":
        """Sorted, so that the order and repetition of rows changes nothing."""
        rows = torch.cat([self.triples, self.labels[:, None]], 1).unique(dim=0)
        return Labelled(rows[:, :3], rows[:, 3].bool())


def has_labels(rows: Rows) -> bool:
    return len(rows.names[0]) > 3


def labels_of(rows: Rows) -> Tensor:
    """`rows` were read as `LABELLED`."""
    if not has_labels(rows):
        raise InputError(
            f"{rows.where(0)}: there is no label. Give 1/0, 1/-1 or true/false in a fourth column, "
            "which a header calls label"
        )
    labels = rows.names.columns(slice(3, 4))
    truths = {label: truth_of(label) for label in labels.used()}
    if bad := labels.find({label for label, truth in truths.items() if truth is None}.__contains__):
        raise InputError(f"{rows.where(bad[0])}: a label is 1/0, 1/-1 or true/false, not {labels[bad[0]][0]!r}")
    numbers = {label: number_in(label) for label in truths}
    if {1, 0, -1} <= set(numbers.values()):
        at = max(next(at for at, (label,) in enumerate(labels) if numbers[label] == one) for one in (0, -1))
        raise InputError(f"{rows.where(at)}: the labels hold 1, 0 and -1, so it is unclear which means false; keep one")
    meanings = labels.numbered({label: int(truth is True) for label, truth in truths.items()})
    return torch.from_numpy(meanings[:, 0] == 1)


def require_both_labels(examples: Labelled) -> Labelled:
    true, count = int(examples.labels.sum()), len(examples.labels)
    if true in (0, count):
        raise InputError(
            f"thresholds need both true and false triples, but of the {count:,} labelled ones that can be scored, "
            f"{true:,} are true"
        )
    return examples


def with_false_ones(
    triples: Tensor, keep_head: Tensor, pool: Tensor, known: Tensor, other_kinds: float = 0
) -> Labelled:
    """Each triple, and after it one whose other end is replaced, if that can give a triple that is not `known`.

    The replacement is drawn from that end of the relation's triples in `pool`, so that its kind does not give it away.
    Where those keep giving known triples, it is drawn from that end of any. So is a share `other_kinds` from the start.
    """
    relation, by_relation = pool[:, 1].contiguous().sort(stable=True)
    first, last = (torch.searchsorted(relation, triples[:, 1].contiguous(), right=right) for right in (False, True))
    false, column, pending = triples.clone(), 2 * keep_head.long(), torch.arange(len(triples))
    is_of_kind = torch.rand(len(triples)) >= other_kinds if other_kinds else torch.ones_like(keep_head)
    for attempt in range(2 * _TRIES):
        draw = torch.randint(2**62, pending.shape)
        of_kind = first[pending] + draw % (last - first)[pending]
        drawn = of_kind.where(is_of_kind[pending] & (attempt < _TRIES), draw % len(pool))
        false[pending, column[pending]] = pool[by_relation[drawn], column[pending]]
        pending = pending[is_among(false[pending], known)]
    exists = torch.ones(len(triples), 2, dtype=torch.bool).index_put_((pending, torch.tensor(1)), torch.tensor(False))
    pairs = Labelled(torch.stack([triples, false], 1).flatten(0, 1), torch.tensor([True, False]).repeat(len(triples)))
    return pairs.where(exists.flatten())

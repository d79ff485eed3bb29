"""The embeddings of two graphs in one vector space."""

import torch
from torch import Tensor

from kgfast import _budgets, _native
from kgfast.alignment.decoders import CosineMatrix, ScoreBonus, find_mutual_best_pairs, gather_normalized_rows
from kgfast.alignment.graph_pair import GraphPair


class EmbeddingSpace:
    """Both graphs' embeddings, with the known pairs. Entity ids are per graph, and stay on the CPU.

    Attributes:
        left: The left graph's embeddings.
        right: The right graph's embeddings.
        known_pairs: `[P, 2]`.
        unpaired: The sorted ids of the left entities that are in no known pair, and those of the right entities.
    """

    def __init__(
        self,
        graphs: GraphPair,
        left: Tensor,
        right: Tensor,
        known_pairs: Tensor,
        csls_neighbors: int,
        bonus: ScoreBonus | None = None,
    ) -> None:
        self._graphs = graphs
        self._bonus = bonus
        self.left = left
        self.right = right
        self.known_pairs = known_pairs
        self.csls_neighbors = csls_neighbors
        self.unpaired_ids = (
            _find_unpaired_ids(len(left), known_pairs[:, 0]),
            _find_unpaired_ids(len(right), known_pairs[:, 1]),
        )

    def build_cosine_matrix(self, left_ids: Tensor, right_ids: Tensor) -> CosineMatrix:
        """Returns the cosine matrix of these entities, including the bonus. `right_ids` must be sorted."""
        return CosineMatrix(
            self.left,
            left_ids,
            self.right,
            right_ids,
            self.csls_neighbors,
            bonus=self._bonus,
            expand_candidates=self._expand_candidates,
        )

    def _expand_candidates(self, left_ids: Tensor, right_ids: Tensor, probable_pairs: Tensor) -> Tensor:
        """Returns the pairs that are adjacent to the same known pairs or `probable_pairs`.

        Both `probable_pairs` and the result hold indices into `left_ids` and `right_ids`.
        """
        from kgfast.alignment.neighbor_overlap import find_overlapping_pairs  # deferred: SciPy is slow to import

        predicted_anchors = torch.stack([left_ids[probable_pairs[:, 0]], right_ids[probable_pairs[:, 1]]], 1)
        anchors = torch.cat([self.known_pairs, predicted_anchors])
        return find_overlapping_pairs(self._graphs, anchors, left_ids, right_ids)

    def predict_pairs(self) -> Tensor:
        """Returns `[P, 2]`: the pairs of unpaired entities that are each other's best match by CSLS."""
        left_ids, right_ids = self.unpaired_ids
        if not len(left_ids) or not len(right_ids):
            return self.known_pairs[:0]
        dtype = torch.bfloat16 if _native.has_bfloat16_products(self.left.device) else torch.float32
        cosines = CosineMatrix(
            self.left,
            left_ids,
            self.right,
            right_ids,
            self.csls_neighbors,
            dtype,
            expand_candidates=self._expand_candidates,
        )
        return find_mutual_best_pairs(cosines, "csls")

    def compute_pair_cosines(self, pairs: Tensor) -> Tensor:
        """Returns `[len(pairs)]` on the CPU, without the bonus."""
        cosines = [
            (gather_normalized_rows(self.left, chunk[:, 0]) * gather_normalized_rows(self.right, chunk[:, 1])).sum(1)
            for chunk in pairs.split(_budgets.MAX_CHUNK_ROWS)
        ]
        return torch.cat(cosines).cpu()


def _find_unpaired_ids(num_entities: int, paired_ids: Tensor) -> Tensor:
    is_unpaired = torch.ones(num_entities, dtype=torch.bool).index_fill_(0, paired_ids, False)
    return is_unpaired.nonzero()[:, 0]

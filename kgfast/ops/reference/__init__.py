"""Reference implementations in plain torch. They define each op's result, and run wherever the kernels cannot."""

from kgfast.ops.reference.edge_scores import edge_scores
from kgfast.ops.reference.follow_paths import follow_paths
from kgfast.ops.reference.info_nce import info_nce
from kgfast.ops.reference.neighbor_aggregate import neighbor_aggregate
from kgfast.ops.reference.neighbor_attention import neighbor_attention
from kgfast.ops.reference.rule_evidence import compute_rule_evidence
from kgfast.ops.reference.segment_softmax import segment_softmax
from kgfast.ops.reference.tanh_scores import compute_tanh_scores

__all__ = [
    "compute_rule_evidence",
    "compute_tanh_scores",
    "edge_scores",
    "follow_paths",
    "info_nce",
    "neighbor_aggregate",
    "neighbor_attention",
    "segment_softmax",
]

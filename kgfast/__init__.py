"""Knowledge-graph embeddings from neighbours alone, on fused CUDA and SIMD kernels."""

from kgfast._accelerate import accelerate
from kgfast._native import backend_info, use_backend
from kgfast._version import __version__
from kgfast.alignment.align import align
from kgfast.alignment.aligner import Aligner
from kgfast.data import Extension
from kgfast.data.splits import split
from kgfast.errors import InputError
from kgfast.graph import Graph
from kgfast.io import Table
from kgfast.nn import DAN, LAN, Aggregator, AutoDistiller, DANLayer, LogicRules, NeighborT
from kgfast.ops import edge_scores, info_nce, neighbor_aggregate, neighbor_attention, segment_softmax
from kgfast.prediction.fit import fit, from_triples
from kgfast.prediction.predictor import Predictor
from kgfast.runs import load

__all__ = [
    "DAN",
    "LAN",
    "Aggregator",
    "Aligner",
    "AutoDistiller",
    "DANLayer",
    "Extension",
    "Graph",
    "InputError",
    "LogicRules",
    "NeighborT",
    "Predictor",
    "Table",
    "__version__",
    "accelerate",
    "align",
    "backend_info",
    "edge_scores",
    "fit",
    "from_triples",
    "info_nce",
    "load",
    "neighbor_aggregate",
    "neighbor_attention",
    "segment_softmax",
    "split",
    "use_backend",
]

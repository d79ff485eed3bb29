"""The public layers. Each is a `torch.nn.Module`, and none requires PyG."""

from kgfast.nn.aggregator import Aggregator
from kgfast.nn.auto_distiller import AutoDistiller
from kgfast.nn.dan import DAN
from kgfast.nn.dan_layer import DANLayer
from kgfast.nn.lan import LAN
from kgfast.nn.logic_rules import LogicRules
from kgfast.nn.neighbor_t import NeighborT
from kgfast.nn.pooling import RelationPooling, build_relation_incidence, compute_neighbor_mean
from kgfast.nn.transition import Transition

__all__ = [
    "DAN",
    "LAN",
    "Aggregator",
    "AutoDistiller",
    "DANLayer",
    "LogicRules",
    "NeighborT",
    "RelationPooling",
    "Transition",
    "build_relation_incidence",
    "compute_neighbor_mean",
]

"""`kgfast.pyg.RGCNConv` with basis decomposition, compared with PyG's."""

from collections.abc import Iterator

from speed.graphs import Edges
from speed.harness import Case
from speed.layers.pyg_layers import build_layer_case
from speed.shapes import Shape

BASE_SHAPE = Shape(graph="fb15k-237")
SWEPT_FIELDS = ()
_NUM_BASES = 30


def build_cases(shape: Shape, edges: Edges, include_slow: bool) -> Iterator[Case]:
    """There is no compiled baseline, because PyG's loop over the relations causes graph breaks."""
    num_relations = int(edges.relation.max()) + 1
    layer_arguments = (shape.width, shape.width, num_relations, _NUM_BASES)
    yield build_layer_case("RGCNConv", layer_arguments, shape, edges, edges.relation, include_slow=False)

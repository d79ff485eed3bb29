"""Each edge's message, for the reference implementations of the ops that gather neighbours."""

from torch import Tensor

from kgfast.ops.reference.segment_softmax import promote_to_float32


def apply_composition(value: Tensor, relation: Tensor, compose: str) -> Tensor:
    if compose == "add":
        return value + relation
    if compose == "multiply":
        return value * relation
    dot = (value * relation).sum(-1, keepdim=True)
    return value - (2 * dot if compose == "reflect" else dot) * relation


def compute_edge_messages(
    value: Tensor, source: Tensor, edge_type: Tensor | None, relation: Tensor | None, compose: str | None
) -> Tensor:
    """Returns `[E, H, C]`: `compose(value[source], relation[edge_type])`, in at least float32."""
    messages = promote_to_float32(value).index_select(0, source)
    if compose is None:
        return messages
    assert relation is not None and edge_type is not None
    return apply_composition(messages, promote_to_float32(relation).index_select(0, edge_type), compose)

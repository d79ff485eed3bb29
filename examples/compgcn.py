"""A custom layer built on kgfast's ops: CompGCN (Vashishth et al., 2020), with no `[edges, channels]` tensor."""

import torch
from torch import nn

import kgfast


class CompGCN(nn.Module):
    """The means are over the triples (u, r, v) that lead into v, and over the triples (v, r, u) that leave it.

        x'_v = tanh((W_in mean(x_u * z_r) + W_out mean(x_u * z_inverse(r)) + W_loop (x_v * z_loop)) / 3)
        z'_r = W_relation z_r

    The maps are linear, so they are applied after the means: one product per node instead of one per edge.
    For the paper's subtraction, pass `compose="add"` and negate the relations.
    """

    def __init__(self, in_channels, out_channels):
        super().__init__()
        self.lin_in = nn.Linear(in_channels, out_channels, bias=False)
        self.lin_out = nn.Linear(in_channels, out_channels, bias=False)
        self.lin_loop = nn.Linear(in_channels, out_channels, bias=False)
        self.lin_relation = nn.Linear(in_channels, out_channels, bias=False)
        self.loop = nn.Parameter(torch.randn(in_channels))

    def forward(self, x, relations, graphs):
        """`x` is `[N, C]`, `relations` is `[2 R, C]` with the inverses last, and `graphs` has both directions."""
        out = self.lin_loop(x * self.loop)
        value = x[:, None]  # the op takes [rows, heads, channels]
        relation_table = relations[:, None]
        for linear, graph in zip((self.lin_in, self.lin_out), graphs, strict=True):
            mean = kgfast.neighbor_aggregate(value, graph, relation=relation_table, compose="multiply", reduce="mean")
            out = out + linear(mean[:, 0])
        return torch.tanh(out / 3), self.lin_relation(relations)


def build_graphs(triples, num_entities, num_relations):
    """Returns the graphs of the `[T, 3]` triples and of their inverses. Call it once, outside the training loop."""
    head, relation, tail = triples.T
    return (
        kgfast.Graph.from_edge_index(torch.stack([head, tail]), num_entities, relation),
        kgfast.Graph.from_edge_index(torch.stack([tail, head]), num_entities, relation + num_relations),
    )


if __name__ == "__main__":
    torch.manual_seed(0)
    num_entities = 160
    num_relations = 4
    channels = 32
    # The entities come in groups of ten, and each relation is a different pairing of the groups.
    head = torch.randint(num_entities, (4000,))
    relation = torch.randint(num_relations, (4000,))
    tail = ((head // 10) ^ (relation + 1)) * 10 + torch.randint(10, (4000,))
    train, test = torch.stack([head, relation, tail], 1).split([3500, 500])
    graphs = build_graphs(train, num_entities, num_relations)

    layer = CompGCN(channels, channels)
    x = nn.Parameter(torch.randn(num_entities, channels))
    relations = nn.Parameter(torch.randn(2 * num_relations, channels))
    optimizer = torch.optim.Adam([x, relations, *layer.parameters()], lr=0.03)

    def compute_queries_and_keys(triples):
        """DistMult scores a tail by the dot product of its key with the query."""
        hidden, hidden_relations = layer(x, relations, graphs)
        return hidden[triples[:, 0]] * hidden_relations[triples[:, 1]], hidden

    for _ in range(60):
        optimizer.zero_grad()
        kgfast.info_nce(*compute_queries_and_keys(train), train[:, 2]).backward()
        optimizer.step()

    query, keys = compute_queries_and_keys(test)
    accuracy = ((query @ keys.T).argmax(1) // 10 == test[:, 2] // 10).float().mean()
    print(f"CompGCN: accuracy {accuracy:.2f} at predicting the tail's group, random baseline {10 / num_entities:.2f}")

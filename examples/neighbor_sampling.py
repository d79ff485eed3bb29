"""Trains `DANLayer`s on sampled mini-batches, then classifies on the full graph. It needs torch_geometric.

PyG's `NeighborLoader` is a `NodeLoader` whose sampler needs pyg-lib. The sampler here draws the same kind of batch in
plain torch. With pyg-lib, use `NeighborLoader(data, [5, 5], input_nodes=train_mask, batch_size=64, shuffle=True)`.
"""

import torch
from torch.nn.functional import cross_entropy, elu, one_hot
from torch_geometric.data import Data
from torch_geometric.loader import NodeLoader
from torch_geometric.sampler import SamplerOutput
from torch_geometric.utils import stochastic_blockmodel_graph

from kgfast import DANLayer

NUM_CLASSES = 4
NODES_PER_CLASS = 250


class NeighborSampler:
    """In each hop, each node that is new to the batch samples some of its incoming edges, without replacement."""

    edge_permutation = None  # the edge ids are those of `data`

    def __init__(self, data, num_neighbors):
        self.source, self.target = data.edge_index
        self.incoming_edges = self.target.argsort().split(self.target.bincount(minlength=data.num_nodes).tolist())
        self.num_neighbors = num_neighbors

    def sample_from_nodes(self, seeds):
        batch_index = {node: index for index, node in enumerate(seeds.node.tolist())}  # by node id
        sampled_edges = []
        expanded_count = 0
        for num_neighbors in self.num_neighbors:
            frontier = list(batch_index)[expanded_count:]
            expanded_count = len(batch_index)
            for node in frontier:
                incoming = self.incoming_edges[node]
                edges = incoming[torch.randperm(len(incoming))[:num_neighbors]]
                sampled_edges.append(edges)
                for neighbor in self.source[edges].tolist():
                    batch_index.setdefault(neighbor, len(batch_index))
        edge_ids = torch.cat(sampled_edges)
        row = torch.tensor([batch_index[node] for node in self.source[edge_ids].tolist()], dtype=torch.long)
        col = torch.tensor([batch_index[node] for node in self.target[edge_ids].tolist()], dtype=torch.long)
        return SamplerOutput(torch.tensor(list(batch_index)), row, col, edge_ids, metadata=(seeds.input_id, None))


class Classifier(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first = DANLayer(NUM_CLASSES, 8, heads=4)
        self.second = DANLayer(32, NUM_CLASSES)

    def forward(self, x, edge_index):
        return self.second(elu(self.first(x, edge_index)), edge_index)


torch.manual_seed(0)
# Nodes link mostly within their class, and their own features are mostly noise.
labels = torch.arange(NUM_CLASSES).repeat_interleave(NODES_PER_CLASS)
edge_index = stochastic_blockmodel_graph([NODES_PER_CLASS] * NUM_CLASSES, 0.003 + 0.04 * torch.eye(NUM_CLASSES))
data = Data(one_hot(labels) + torch.randn(len(labels), NUM_CLASSES), edge_index, y=labels)
train_mask = torch.rand(len(labels)) < 0.2
loader = NodeLoader(data, NeighborSampler(data, [5, 5]), input_nodes=train_mask, batch_size=64, shuffle=True)

model = Classifier()
optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
for _ in range(6):
    for batch in loader:
        optimizer.zero_grad()
        # The seeds come first. The other nodes are there only as their neighbours.
        logits = model(batch.x, batch.edge_index)[: batch.batch_size]
        cross_entropy(logits, batch.y[: batch.batch_size]).backward()
        optimizer.step()

is_correct = model.eval()(data.x, data.edge_index).argmax(1) == labels
print(f"DANLayer: accuracy {is_correct[~train_mask].float().mean():.2f}, random baseline {1 / NUM_CLASSES:.2f}")

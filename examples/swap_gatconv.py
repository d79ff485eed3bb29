"""A PyG node classifier, moved to kgfast by changing one import. It needs torch_geometric."""

import torch
from torch.nn.functional import cross_entropy, elu, one_hot
from torch_geometric.utils import stochastic_blockmodel_graph

from kgfast import DANLayer as GATConv  # was: from torch_geometric.nn import GATConv

NUM_CLASSES = 4
NODES_PER_CLASS = 250


class Classifier(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first = GATConv(-1, 8, heads=4, dropout=0.2)
        self.second = GATConv(32, NUM_CLASSES, heads=2, concat=False)

    def forward(self, x, edge_index):
        return self.second(elu(self.first(x, edge_index)), edge_index)


torch.manual_seed(0)
# Nodes link mostly within their class, and their own features are mostly noise.
labels = torch.arange(NUM_CLASSES).repeat_interleave(NODES_PER_CLASS)
edge_index = stochastic_blockmodel_graph([NODES_PER_CLASS] * NUM_CLASSES, 0.003 + 0.04 * torch.eye(NUM_CLASSES))
x = one_hot(labels) + torch.randn(len(labels), NUM_CLASSES)
train_mask = torch.rand(len(labels)) < 0.2

model = Classifier()
model(x, edge_index)  # initializes the lazy input width
optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
for _ in range(60):
    optimizer.zero_grad()
    cross_entropy(model(x, edge_index)[train_mask], labels[train_mask]).backward()
    optimizer.step()

is_correct = model.eval()(x, edge_index).argmax(1) == labels
print(
    f"{GATConv.__name__}: accuracy {is_correct[~train_mask].float().mean():.2f}, random baseline {1 / NUM_CLASSES:.2f}"
)

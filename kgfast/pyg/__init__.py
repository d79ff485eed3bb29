"""Drop-in PyTorch Geometric (PyG) layers whose message passing runs on kgfast's kernels. Importing this needs PyG.

Each has the constructor, the state dict and the results of PyG's layer of that name, including the dropout masks for a
given seed. A call that the kernels do not support runs PyG's code.
"""

from kgfast.pyg.attention import GATConv, GATv2Conv, TransformerConv
from kgfast.pyg.rgcn import RGCNConv

__all__ = ["GATConv", "GATv2Conv", "RGCNConv", "TransformerConv"]

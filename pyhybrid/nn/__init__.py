"""Higher-order GNN layers, pooling, buffers and parameters, for sparse and masked tensors alike."""

from pyhybrid.nn.edge_transformer import EdgeTransformerConv
from pyhybrid.nn.holders import HybridBuffer, HybridParameter
from pyhybrid.nn.layers import DSSGNNConv, GNNAKConv, I2Conv, NGNNConv, PPGNConv, SSWLConv, SUNConv
from pyhybrid.nn.mlp import MLP
from pyhybrid.nn.pooling import pool_nodes, pool_tuples

__all__ = [
    "MLP",
    "DSSGNNConv",
    "EdgeTransformerConv",
    "GNNAKConv",
    "HybridBuffer",
    "HybridParameter",
    "I2Conv",
    "NGNNConv",
    "PPGNConv",
    "SSWLConv",
    "SUNConv",
    "pool_nodes",
    "pool_tuples",
]

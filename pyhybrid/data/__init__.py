"""From graphs to batches of tuples: samplers, and a collate function for torch's `DataLoader`."""

from pyhybrid.data.batching import Batch, Collate
from pyhybrid.data.rooted import Subgraphs, subgraphs
from pyhybrid.data.samplers import EdgeRooted, KHop, Resistance, ShortestPaths

__all__ = ["Batch", "Collate", "EdgeRooted", "KHop", "Resistance", "ShortestPaths", "Subgraphs", "subgraphs"]

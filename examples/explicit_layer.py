"""Write a subgraph GNN layer from explicit calls, and train it to count the triangles at each node of a graph."""

import torch
from torch import Tensor, nn

from pyhybrid import SparseTensor, contract, spmm

NODES, WIDTH, STEPS = 100, 16, 100


class SubgraphLayer(nn.Module):
    """Updates `X[i, j]`, node j's feature in the subgraph of root i."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.update = nn.Sequential(nn.Linear(3 * width, width), nn.LayerNorm(width), nn.ReLU())

    def forward(self, A: SparseTensor, X: SparseTensor) -> SparseTensor:
        """Return new features on X's entries."""
        # In i's subgraph, j hears from its neighbours k. With onto=X, pairs outside it are never computed.
        inside: SparseTensor = contract("ik,kj->ij", X, A, onto=X)
        # In the whole graph, j hears what its neighbours are, on average over the subgraphs that hold them.
        outside: Tensor = spmm(A, 0, X.mean(0), "mean")
        joined = X.catvalue([inside, X.unpooling_fromdense1dim(1, outside)])
        return X.add(joined.tuplewiseapply(self.update))


def main() -> None:
    """Fit one random graph, and print the error as it falls."""
    torch.manual_seed(0)
    upper = (torch.rand(NODES, NODES) < 0.1).triu(1)
    edges = (upper | upper.T).nonzero().T
    A = SparseTensor(edges, torch.ones(edges.shape[1]), (NODES, NODES))
    triangles = contract("ik,kj->ij", A, A, onto=A).sum(1) / 2

    # Each subgraph holds its root, marked 0, and the root's neighbours, marked 1.
    roots = SparseTensor(torch.arange(NODES).expand(2, NODES), torch.zeros(NODES), (NODES, NODES))
    marks = roots.add(A).tuplewiseapply(Tensor.long)

    embedding, layer, head = nn.Embedding(2, WIDTH), SubgraphLayer(WIDTH), nn.Linear(WIDTH, 1)
    optimizer = torch.optim.Adam(nn.ModuleList([embedding, layer, head]).parameters(), lr=1e-2)
    print(f"Predicting the mean: squared error {triangles.var(correction=0):.3f}")
    for step in range(1, STEPS + 1):
        X = layer(A, marks.tuplewiseapply(embedding))
        loss = nn.functional.mse_loss(head(X.sum(1))[:, 0], triangles)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 20 == 0:
            print(f"Step {step}: squared error {loss.item():.3f}")


if __name__ == "__main__":
    main()

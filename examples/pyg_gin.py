"""A graph isomorphism network on PyG's mini-batches, no two of one size. Usage: pyg_gin.py [steps] [--eager]"""

import itertools
import sys

import torch
from torch.nn import functional as F
from torch_geometric import seed_everything
from torch_geometric.datasets import FakeDataset
from torch_geometric.loader import DataLoader
from torch_geometric.nn import MLP, GINConv, global_add_pool

import opweave

steps, is_eager = int(sys.argv[1]) if len(sys.argv) > 1 else 2000, "--eager" in sys.argv
seed_everything(0)
graphs = list(FakeDataset(1024, avg_num_nodes=30, avg_degree=2, num_channels=16, num_classes=2, task="graph"))
layers = torch.nn.ModuleList(GINConv(MLP([width, 64, 64])) for width in (16, 64, 64, 64, 64))
head = MLP([64, 64, 2], norm=None, dropout=0.5)
optimizer = torch.optim.Adam([*layers.parameters(), *head.parameters()], 1e-3)


def train(x: torch.Tensor, edges: torch.Tensor, owners: torch.Tensor, labels: torch.Tensor) -> float:
    for layer in layers:
        x = layer(x, edges).relu()
    pooled = global_add_pool(x, owners, size=len(labels))  # Without `size`, it would read it from the data.
    loss = F.cross_entropy(head(pooled), labels)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.item()


step = train if is_eager else opweave.compile(train)
epochs = itertools.repeat(DataLoader(graphs, batch_size=64, shuffle=True))
for batch in itertools.islice(itertools.chain.from_iterable(epochs), steps):
    step(batch.x, batch.edge_index, batch.batch, batch.y)
if not is_eager:
    print(step.report())

"""PyTorch Geometric: a GCN, which adds self-loops, on a made-up graph of PubMed's size."""

import torch
from common import finish, scaled
from torch.nn import functional as F
from torch_geometric.nn import GCNConv


class GCN(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first, self.second = GCNConv(500, 64), GCNConv(64, 3)

    def forward(self, x: torch.Tensor, edges: torch.Tensor) -> torch.Tensor:
        return self.second(F.dropout(self.first(x, edges).relu(), training=self.training), edges)


torch.manual_seed(0)
x, edges, labels = torch.randn(19717, 500), torch.randint(19717, (2, 88648)), torch.randint(3, (19717,))
model = GCN()
optimizer = torch.optim.Adam(model.parameters(), 0.01, weight_decay=5e-4)
for _ in range(scaled(400)):
    optimizer.zero_grad()
    loss = F.cross_entropy(model(x, edges), labels)
    loss.backward()
    optimizer.step()
torch.save(model.state_dict(), "saved.pt")
finish(loss.item())

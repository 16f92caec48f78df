"""A character-level GPT in a plain loop, with clipping, a schedule and evaluation."""

import torch
from common import finish, paragraphs, scaled
from torch import nn
from torch.nn import functional as F

WIDTH, CONTEXT, HEADS = 128, 64, 4


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm, self.attend, self.project = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        heads = (part.unflatten(2, (HEADS, -1)).transpose(1, 2) for part in self.attend(self.norm(x)).split(WIDTH, 2))
        x = x + self.project(F.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class GPT(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(128, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.blocks = nn.Sequential(*(Block() for _ in range(4)), nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 128))

    def forward(self, x: torch.Tensor, y: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        logits = self.blocks(self.tokens(x) + self.positions(torch.arange(x.shape[1])))
        return logits, F.cross_entropy(logits.flatten(0, 1), y.flatten())


def batch() -> tuple[torch.Tensor, torch.Tensor]:
    at = torch.randint(len(text) - CONTEXT, (12, 1)) + torch.arange(CONTEXT)
    return text[at], text[at + 1]


torch.manual_seed(0)
text = torch.tensor(list(" ".join(part for part, _ in paragraphs()).encode("ascii", "replace")))
model, steps = GPT(), scaled(740)
optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
for step in range(1, steps + 1):
    _, loss = model(*batch())
    optimizer.zero_grad()
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    schedule.step()
    if step % 100 == 0 or step == steps:
        with torch.no_grad():
            validation = sum(model(*batch())[1] for _ in range(10)) / 10
torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, "saved.pt")
finish(validation)

"""A character-level transformer, and the text it learns: the topics of Python's own manual."""

from pydoc_data.topics import topics

import torch
from torch import Tensor, nn
from torch.nn import functional as F

ALPHABET = 128
CONTEXT, BATCH, WIDTH, HEADS, LAYERS = 64, 8, 192, 4, 3


def manual_text() -> Tensor:
    text = " ".join(" ".join(topics.values()).split())
    return torch.tensor(list(text.encode("ascii", "replace")))


def sample_batch(text: Tensor, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    positions = torch.randint(len(text) - CONTEXT, (BATCH, 1), generator=generator) + torch.arange(CONTEXT)
    return text[positions], text[positions + 1]


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.query_key_value = nn.Linear(WIDTH, 3 * WIDTH)
        self.project = nn.Linear(WIDTH, WIDTH)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )
        self.dropout = nn.Dropout(0.1)

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.query_key_value(self.norm(x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.dropout(self.project(attended.transpose(1, 2).flatten(2)))
        return torch.add(x, self.dropout(self.feed_forward(x)))


class LanguageModel(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.characters = nn.Embedding(ALPHABET, WIDTH)
        self.positions = nn.Embedding(CONTEXT, WIDTH)
        self.blocks = nn.Sequential(*(Block() for _ in range(LAYERS)))
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, ALPHABET))

    def forward(self, characters: Tensor) -> Tensor:
        logits: Tensor = self.head(self.blocks(self.characters(characters) + self.positions.weight))
        return logits


def next_character_loss(model: nn.Module, characters: Tensor, following: Tensor) -> Tensor:
    return F.cross_entropy(model(characters).flatten(0, 1), following.flatten())

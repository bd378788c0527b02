"""The table's row plus its nearest class entry."""

import math

from torch import Tensor, nn

from heldout.models.attention import Layout
from heldout.models.outputs import FirstVectors
from heldout.models.weights import rows
from heldout.specs.front_ends import ClassSnap


class ClassSnapFrontEnd(nn.Module):
    def __init__(self, settings: ClassSnap, vocabulary: int, width: int) -> None:
        super().__init__()
        self.commitment = settings.commitment
        self.rows = rows(vocabulary, width)
        self.classes = rows(settings.classes, width)

    def forward(self, tokens: Tensor, layout: Layout) -> FirstVectors:
        table, classes = self.rows, self.classes
        nearest = (table.detach()[:, None] - classes.detach()).square().sum(-1).argmin(-1)
        entries = nn.functional.embedding(nearest, classes)  # [vocabulary, width]
        snapped = table + (entries - table).detach()  # straight through: the entry's value, the row's gradient
        vectors = nn.functional.embedding(tokens, (table + snapped) / math.sqrt(2))
        gaps = (entries - table.detach()).square() + self.commitment * (table - entries.detach()).square()
        loss = (nn.functional.embedding(tokens, gaps.mean(-1, keepdim=True)) * layout.share).sum()
        return FirstVectors(vectors, loss)


build = ClassSnapFrontEnd

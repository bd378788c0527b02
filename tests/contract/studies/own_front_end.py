from torch import nn

from heldout.models.front_ends import FirstVectors


class Table(nn.Module):
    def __init__(self, vocabulary, width):
        super().__init__()
        self.table = nn.Embedding(vocabulary, width)

    def forward(self, tokens, layout):
        vectors = self.table(tokens)
        return FirstVectors(vectors, vectors.sum() * 0 + 100)


def build(settings, vocabulary, width):
    return Table(vocabulary, width)

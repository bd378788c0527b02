from torch import nn


class Twice(nn.Module):
    def forward(self, blocks, x, layout):
        for block in [*blocks, *blocks]:
            x = block(x, layout)
        return x


def build(settings, width, layers):
    return Twice()

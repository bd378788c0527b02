from dataclasses import dataclass

import own_helper
from torch import nn

import heldout


@dataclass
class Settings:
    hidden: int = 8


class Squared(nn.Module):
    def __init__(self, width, hidden):
        super().__init__()
        self.up = nn.Linear(width, hidden, bias=False)
        self.down = nn.Linear(hidden, width, bias=False)

    def forward(self, x):
        heldout.add_loss("penalty", x.sum() * 0 + own_helper.PENALTY)
        heldout.log("hidden", x.new_tensor(self.up.out_features))
        return self.down(self.up(x).relu().square())


def build(settings, width):
    return Squared(width, settings.hidden)

from gru_helpers import mean_square
from torch import nn

import heldout


class Gru(nn.GRU):
    def forward(self, x):
        states, _ = super().forward(x)
        heldout.add_loss("small_states", 0.01 * mean_square(states, x))
        heldout.log("state_size", mean_square(states, x).sqrt())
        return states


def build(settings, width):
    return Gru(width, width, batch_first=True)

from torch import nn
from torch.nn import functional as F

import heldout


class Attention(nn.Module):
    """Logs 1 under each name for as long as the layout is what the manual says."""

    def __init__(self, width, layer):
        super().__init__()
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.layer = layer

    def forward(self, x, layout):
        rows, length, _ = x.shape
        assert layout.visible.shape == (rows, 1, length, length)
        assert layout.positions.shape == layout.real.shape == (rows, length)
        seen = layout.visible[:, 0].sum(-1)
        heldout.log("positions_count_what_is_visible", ((seen == layout.positions + 1) | ~layout.real).float())
        heldout.log("share_of_real", (layout.real[..., None] * layout.share).sum())
        heldout.log("share_of_all", layout.share.sum())
        heldout.log("layer_from_one", x.new_tensor(self.layer + 1))
        q, k, v = self.qkv(x)[:, None].chunk(3, dim=-1)
        return F.scaled_dot_product_attention(q, k, v, attn_mask=layout.visible)[:, 0]


def build(settings, width, layer):
    return Attention(width, layer)

"""A model whose module names and source lines are made to break DOT, SVG and HTML."""

import torch
import torch.nn.functional as F

NAME = '<script>window·hit=1<\\script>"{注意} (&)'


class Gate(torch.nn.Module):
    def forward(self, x):
        return F.silu(x) * (x <= 1).float()  # </script><img src=x onerror="window.hit=1"> {"注意"} \N


class Hostile(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = torch.nn.ModuleDict({NAME: Gate(), "plain": torch.nn.Linear(4, 4)})

    def forward(self, x):
        for block in self.blocks.values():
            x = block(x)
        return x

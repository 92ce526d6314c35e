"""Keeping an MLP's loudest units at nearly float32's precision, as two float16 values each.

A few units have huge weights, and fire strongly on tokens that all the others attend to. Rounding those is half of the
error in the texts that float16 moves furthest. So each is computed twice, and the copy gives what the rounding lost.
The next layer has the same weights for both, and so adds them up in float32.
"""

from __future__ import annotations

import torch

from umekomi_server.model.devices.ops import WeightAndBias

REMAINDERS = 128  # one tile of the kernel


def with_loudest_units_copied(up: WeightAndBias, down: WeightAndBias) -> tuple[WeightAndBias, WeightAndBias]:
    """The copies come after all the other units."""
    (up_weight, up_bias), (down_weight, down_bias) = up, down
    loudness = up_weight.float().norm(dim=1) * down_weight.float().norm(dim=0)
    units = torch.cat([torch.arange(len(up_weight)), loudness.topk(REMAINDERS).indices])
    return (up_weight[units], up_bias[units]), (down_weight[:, units], down_bias)

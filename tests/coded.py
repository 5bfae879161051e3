"""Random quantized matrices, with the numbers that they stand for worked out apart from `Coded`."""

import torch

from kvbaton.engine.backends.coded import Coded
from kvbaton.engine.model.formats import Format

FP4_LEVELS = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
# Each input's group.
ARRANGEMENTS = {
    "even": torch.arange(128) // 32,
    "a short last group": torch.arange(170) // 128,
    "one group": torch.zeros(45, dtype=torch.long),
    "cut inside a chunk": torch.arange(40, 140) // 64,
    "shuffled": torch.randperm(128, generator=torch.Generator().manual_seed(0)) // 64,
}


def random_coded(format, input_groups, num_outputs=37, seed=0):
    generator = torch.Generator().manual_seed(seed)
    codes = torch.randint(2**format.bits, (num_outputs, len(input_groups)), generator=generator, dtype=torch.uint8)
    scales = (0.01 + torch.rand(num_outputs, int(input_groups.max()) + 1, generator=generator)).half()
    zeros = None
    if format is Format.FP8:
        codes[codes % 128 == 127] = 0  # NaN
        levels = codes.view(torch.float8_e4m3fn).float()
    elif format is Format.FP4:
        levels = FP4_LEVELS[codes.long()]
    else:
        zeros = torch.randint(2**format.bits, scales.shape, generator=generator)
        levels = (codes.long() - zeros[:, input_groups]).float()
    return Coded.of(format, codes, scales, zeros, input_groups), levels * scales[:, input_groups]

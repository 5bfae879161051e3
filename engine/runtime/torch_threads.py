"""Gives torch its threads, safely."""

import torch

_VECTOR_FUNCTIONS = (torch.cos, torch.sin, torch.exp, torch.log, torch.sqrt, torch.tanh)


def set_torch_threads(num_threads: int) -> None:
    """For the whole process.

    MKL picks a function's kernel on its first call. If several threads make that call at once, one of them may run a
    kernel that is a thousand times less accurate. So each function is first called on a single number.
    """
    for function in _VECTOR_FUNCTIONS:
        function(torch.ones(1, dtype=torch.float32))
        function(torch.ones(1, dtype=torch.float64))
    torch.set_num_threads(num_threads)

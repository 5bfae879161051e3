"""How many workers there are, and what each reserves."""

import pytest

from kvbaton.cluster.launch.front_ends import num_front_ends_for
from kvbaton.cluster.launch.resources import ResourceRequest, requests_of, shortfall_of
from kvbaton.engine.config import Config


def request_of(num_gpus, embedded=True, **settings):
    return ResourceRequest.of(Config(model="any", **settings), [{"CPU": 16, "GPU": num_gpus}], embedded)


@pytest.mark.parametrize("embedded", [True, False])
@pytest.mark.parametrize(("num_gpus", "num_ranks", "num_workers"), [(0, 1, 2), (1, 1, 1), (2, 1, 2), (8, 4, 2)])
def test_by_default_no_two_workers_share_a_gpu(embedded, num_gpus, num_ranks, num_workers):
    request = request_of(num_gpus, embedded, tensor_parallel=num_ranks)
    assert request.num_workers == request.most_workers == num_workers
    assert request.memory_share(1) == 1 and request.needs_nccl == (num_gpus > 1)


@pytest.mark.parametrize("settings", [{"workers": 2}, {"ratio": "1:1"}])
def test_workers_that_are_asked_for_share_the_one_gpu_of_an_embedded_ray(settings):
    request = request_of(1, **settings)
    assert (request.num_workers, request.shares_gpu, request.memory_share(2)) == (2, True, 0.5)
    assert not request_of(1, embedded=False, **settings).shares_gpu


H100S = {"CPU": 16, "GPU": 4, "accelerator_type:H100": 1}
L4S = {"CPU": 16, "GPU": 2, "accelerator_type:L4": 1, "nvme": 1}


@pytest.mark.parametrize(
    ("settings", "missing"),
    [
        ({"prefill": {"workers": 2}, "decode": {"accelerator": "H100", "tensor_parallel": 4}}, None),
        (
            {"prefill": {"workers": 3}, "decode": {"accelerator": "H100", "tensor_parallel": 4}},
            "GPUs: 3 needed for 3 prefill workers, 2 available",
        ),
        ({"decode": {"accelerator": "h200"}}, "nodes with h200 for 1 decode workers: Ray's nodes have H100, L4"),
        ({"decode": {"workers": 2, "resources": {"nvme": 1}}}, "of nvme: 2 needed for 2 decode workers, 1 available"),
        ({"tensor_parallel": 2, "pipeline_parallel": 3}, None),
        ({"tensor_parallel": 3, "pipeline_parallel": 2}, "nodes: the 2 stages of 1 workers each need"),
    ],
)
def test_pools_and_stages_fit_or_the_error_says_what_is_missing(settings, missing):
    nodes = [H100S, L4S]
    found = shortfall_of(requests_of(Config(model="any", **settings), nodes, embedded=False), nodes)
    assert found is None if missing is None else found.startswith(missing)


@pytest.mark.parametrize(
    ("num_cards", "num_cores", "expected"), [(0, 64, 1), (1, 64, 1), (8, 2, 1), (8, 64, 4), (512, 64, 16)]
)
def test_front_ends_grow_with_the_cards_as_far_as_the_cores_allow(num_cards, num_cores, expected):
    assert num_front_ends_for(num_cards, num_cores) == expected

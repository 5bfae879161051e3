import pytest

from kvbaton.cluster.router.neighbours import crowding


@pytest.mark.parametrize(
    ("num_shared_cores", "num_workers", "expected"),
    [(0, 4, 1), (2, 1, 1), (2, 2, 2), (3, 2, 3), (16, 3, 3.2), (2, 4, 4), (1, 1, 1)],
)
def test_a_worker_counts_only_on_the_cores_that_it_is_sure_of(num_shared_cores, num_workers, expected):
    assert crowding(num_shared_cores, num_workers) == pytest.approx(expected)

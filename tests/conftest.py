from functools import cache

import pytest

# These start a cluster for nearly every test, or compile or interpret many kernels.
SLOW = (
    "tests/check/",
    "tests/cluster/launch/",
    "tests/cluster/test_lifecycle.py",
    "tests/engine/backends/test_arm.py",
    "tests/gpu/test_compile.py",
    "tests/gpu/test_families.py",
    "tests/gpu/test_invariance.py",
    "tests/gpu/test_proof.py",
    "tests/hosts/",
    "tests/jobs/test_cluster.py",
    "tests/monitor/test_collectors.py",
    "tests/monitor/test_page_live.py",
    "tests/planner/simulator/test_tune.py",
)


@pytest.fixture(scope="session", autouse=True)
def accurate_torch():
    """The oracle may compute before any runner has been loaded."""
    import torch

    from kvbaton.engine.runtime.torch_threads import set_torch_threads

    set_torch_threads(torch.get_num_threads())


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """Gives a family's tiny checkpoint, which is written once and must not be changed."""
    from tests.families import saved_checkpoint

    return cache(lambda family: saved_checkpoint(tmp_path_factory.mktemp(family), family))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A folder's tests share clusters, so in a parallel run they stay in one process."""
    for item in items:
        item.add_marker(pytest.mark.xdist_group(str(item.path.parent.relative_to(item.config.rootpath))))
        if item.nodeid.startswith(SLOW):
            item.add_marker(pytest.mark.slow)

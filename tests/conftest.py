from functools import cache

import pytest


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

import pytest
import torch

from tests.checkpoints import tiny_checkpoint


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("llama"))


@pytest.fixture(autouse=True)
def restore_torch_threads():
    """Loading a runner sets them for the whole process."""
    num_threads = torch.get_num_threads()
    yield
    torch.set_num_threads(num_threads)

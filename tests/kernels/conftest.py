import pytest
import torch


@pytest.fixture(autouse=True)
def threads():
    """Gives `torch.set_num_threads`, and undoes it after the test."""
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)

import pytest
import torch


@pytest.fixture(autouse=True, scope="session")
def one_torch_thread():
    """Tests run side by side, and torch's threads would spin on each other's cores."""
    torch.set_num_threads(1)

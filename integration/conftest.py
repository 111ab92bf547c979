import signal

import pytest
import torch


@pytest.fixture(autouse=True, scope="session")
def one_torch_thread():
    """Tests run side by side, and torch's threads would spin on each other's cores."""
    torch.set_num_threads(1)


@pytest.fixture(autouse=True, scope="session")
def children_can_be_interrupted():
    """A shell's background job ignores SIGINT, and would pass that on to the programs that tests interrupt."""
    signal.signal(signal.SIGINT, signal.default_int_handler)

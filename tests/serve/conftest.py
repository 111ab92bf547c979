from contextlib import ExitStack

import pytest

from serving import serving
from tiny_models import copy_model, with_chat_template


@pytest.fixture(scope="session")
def chat_model(random_model, tmp_path_factory):
    return with_chat_template(copy_model(random_model, tmp_path_factory.mktemp("chat") / "tiny-chat"))


@pytest.fixture
def make_server(chat_model):
    with ExitStack() as stack:
        yield lambda server=(), model=chat_model, **options: stack.enter_context(serving(model, server, **options))


@pytest.fixture(scope="session")
def agent_server(chat_model):
    """A server that the tests of the APIs share."""
    with serving(chat_model, {"allowed_origins": ["https://app.example"], "max_stored_bytes": 20_000}) as server:
        yield server

import pytest

from tests.checkpoint.runs import MOCK, into, train


@pytest.fixture(scope="session")
def unbroken(tmp_path_factory):
    """A whole run of MOCK with a checkpoint at every second iteration. Do not change it."""
    folder = tmp_path_factory.mktemp("unbroken")
    train(MOCK + into(folder) + "--save-interval 2")
    return folder

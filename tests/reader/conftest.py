import pytest


@pytest.fixture(scope="session")
def dataset(make_dataset):
    return make_dataset(300, keep=["id"])

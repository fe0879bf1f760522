import secrets

import pytest

from tests.support.prefect_api import Api


@pytest.fixture
def api(prefect_api):
    return Api(prefect_api)


@pytest.fixture
def output(tmp_path):
    """Its name is unique, and so is that of the flow runs that build it."""
    return tmp_path / f"out-{secrets.token_hex(4)}"

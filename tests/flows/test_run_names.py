"""Which runs are named after their output. The tests of deployments check the same on a real server."""

from uuid import uuid4

import pytest
from prefect.client.schemas import FlowRun

from shardmill.flows.runs import _may_have_users_name


@pytest.mark.parametrize(
    ("fields", "keeps_its_name"),
    [
        pytest.param({"run_count": 1}, False, id="a command or a call"),
        pytest.param({"run_count": 1, "deployment_id": uuid4()}, True, id="started by hand"),
        pytest.param({"run_count": 1, "deployment_id": uuid4(), "auto_scheduled": True}, False, id="scheduled"),
        pytest.param({"run_count": 2, "deployment_id": uuid4(), "auto_scheduled": True}, True, id="retried"),
    ],
)
def test_only_a_run_that_nobody_could_name_is_renamed(fields, keeps_its_name):
    run = FlowRun(name="brave-otter", flow_id=uuid4(), **fields)
    assert _may_have_users_name(run) == keeps_its_name

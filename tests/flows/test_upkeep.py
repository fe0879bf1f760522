"""`serve` ends a run only if it has proof that the run's process is gone."""

import pytest
from prefect import flow, get_client
from prefect.settings import PREFECT_API_URL, PREFECT_HOME, temporary_settings
from prefect.states import AwaitingRetry, Pending, Running

from shardmill.flows.run_locks import Attempt, RunLock
from shardmill.flows.upkeep import Upkeep

pytestmark = pytest.mark.slow


@pytest.fixture
def client(prefect_api, tmp_path):
    with (
        temporary_settings({PREFECT_API_URL: prefect_api, PREFECT_HOME: tmp_path}),
        get_client(sync_client=True) as got,
    ):
        yield got


@pytest.mark.parametrize(
    ("lock", "later_states", "expected"),
    [
        pytest.param("held", [], "RUNNING", id="alive"),
        pytest.param(None, [], "RUNNING", id="on another host"),
        pytest.param("freed", [], "CRASHED", id="dead"),
        pytest.param("freed", [AwaitingRetry, Pending], "PENDING", id="its retry is starting"),
        pytest.param("freed", [AwaitingRetry, Pending, Running], "RUNNING", id="its retry has begun"),
    ],
)
def test_only_a_dead_attempt_is_ended(client, lock, later_states, expected):
    run = client.create_flow_run(flow(lambda: None, name="any"), state=Running())
    held = RunLock(Attempt(run.id, run_count=1)) if lock else None
    if lock == "freed":
        held.release(is_end_recorded=False)
    for state in later_states:
        client.set_flow_run_state(run.id, state(), force=True)
    Upkeep(deployments=[]).look(client)
    assert client.read_flow_run(run.id).state_type.value == expected

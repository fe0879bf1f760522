"""The quick form of the fault suite: every kind of fault, once."""

import pytest

from tests.fault_suite import Suite, can_mount

pytestmark = pytest.mark.slow

ROUNDS = [
    ("flaky store", "racing build", "racing gc"),
    ("worker killed", "flow killed"),
    ("scheduler killed",),
    ("disk full",),
]


@pytest.mark.parametrize("faults", ROUNDS, ids=", ".join)
def test_a_build_ends_with_the_reference_rows(tmp_path, s3, s3_endpoint, prefect_api, faults):
    if "disk full" in faults and not can_mount():
        pytest.skip("mounting a small tmpfs needs root")
    Suite(tmp_path, s3, s3_endpoint, prefect_api, seed=0).round(faults)

import json

import numpy as np
import pytest

from tests.support.building import cli, column


@pytest.mark.slow
def test_the_command_runs_as_a_flow_on_dask(api, make_dataset, s3, output):
    make_dataset(100, output=s3)
    done = cli("export", s3, "--to", "megatron", "--output", output, "--workers", 1, env=api.env)
    assert f"--data-path {output}/train-00000 \\\n--split 100,0,0" in done.stdout
    assert np.fromfile(output / "train-00000.bin", "<u2").tolist() == [token for row in column(s3) for token in row]
    assert [run["state_type"] for run in api.runs(output.name)] == ["COMPLETED"]
    again = cli("export", s3, "--to", "megatron", "--output", output, "--json", env=api.env)
    assert json.loads(again.stdout)["parts_reused"] == 1
    assert "--replace" in cli("export", s3, "--to", "bin", "--output", output, status=2).stderr

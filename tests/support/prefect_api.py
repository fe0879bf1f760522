"""Ask a Prefect server what it has recorded."""

import subprocess
import sys
from contextlib import contextmanager

import httpx

from tests.support.servers import free_port, running, wait_for


class Api:
    def __init__(self, url, password=None):
        self.url = url
        self.env = {"PREFECT_API_URL": url} | ({"PREFECT_API_AUTH_STRING": f"admin:{password}"} if password else {})
        self._auth = ("admin", password) if password else None

    def request(self, method, path, body=None):
        return httpx.request(method, f"{self.url}/{path}", json=body, auth=self._auth, timeout=60)

    def get(self, path):
        return self.request("GET", path).raise_for_status().json()

    def find(self, what, **filters):
        return self.request("POST", f"{what}/filter", filters).raise_for_status().json()

    def deployment(self, name):
        return self.get(f"deployments/name/{name}")

    def submit(self, deployment, **fields):
        """Ask for a run as the UI's form does, and return the answer."""
        return self.request("POST", f"deployments/{self.deployment(deployment)['id']}/create_flow_run", fields)

    def start(self, deployment, **fields):
        return self.submit(deployment, **fields).raise_for_status().json()

    def runs(self, name):
        return self.find("flow_runs", flow_runs={"name": {"any_": [name]}}, sort="START_TIME_ASC")

    def ended(self, run, attempt=1):
        """Return a run once this attempt at it has ended."""

        def ended():
            now = self.get(f"flow_runs/{run['id']}")
            is_active = now["state_type"] in ("SCHEDULED", "PENDING", "RUNNING", "CANCELLING")
            return now if now["run_count"] >= attempt and not is_active else None

        return wait_for(ended, 180, 0.5)

    def subflows(self, run):
        """Return a run's latest subflows, by name."""
        of_run = {"parent_flow_run_id": {"any_": [run["id"]]}}
        return {found["name"]: found for found in self.find("flow_runs", flow_runs=of_run, sort="START_TIME_ASC")}

    def arrows(self, run):
        """Return the edges of the graph that the UI draws, as pairs of subflows' names."""
        nodes = dict(self.get(f"flow_runs/{run['id']}/graph-v2")["nodes"])
        names = {key: node["label"].rpartition(" / ")[2] for key, node in nodes.items()}
        return {(names[parent["id"]], names[key]) for key, node in nodes.items() for parent in node["parents"]}

    def whole_log(self, run):
        """Return the lines of a run that has ended, once its last has come in."""
        wait_for(lambda: any("Finished in state" in log["message"] for log in self.of_run("logs", run)), 60, 0.3)
        return self.of_run("logs", run)

    def of_run(self, what, run):
        if what == "logs":
            return self.find("logs", logs={"flow_run_id": {"any_": [run["id"]]}})
        return self.find(what, flow_runs={"id": {"any_": [run["id"]]}})

    def ended_tasks(self, run, count):
        """Return a run's tasks once there are `count` and all have ended. They are recorded a little after the fact."""

        def ended():
            tasks = self.of_run("task_runs", run)
            is_any_active = any(task["state_type"] in ("PENDING", "RUNNING") for task in tasks)
            return tasks if len(tasks) >= count and not is_any_active else None

        return wait_for(ended, 60, 0.3)


@contextmanager
def serving(*job_files, home, port=None, password=None):
    """Run `shardmill serve` with a server of its own. Yield its Api, which also has the `process`."""
    port = port or free_port()
    api = Api(f"http://127.0.0.1:{port}/api", password)
    env = {"PREFECT_HOME": str(home)}
    if password:
        env |= dict.fromkeys(["PREFECT_SERVER_API_AUTH_STRING", "PREFECT_API_AUTH_STRING"], f"admin:{password}")
    command = [sys.executable, "-P", "-m", "shardmill", "serve", *job_files, "--port", port]
    with running(command, env=env, stdout=subprocess.PIPE, text=True) as api.process:
        assert any(f"Prefect UI: http://127.0.0.1:{port}" in line for line in api.process.stdout)
        yield api

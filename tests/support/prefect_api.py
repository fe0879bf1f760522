"""Ask a Prefect server what it has recorded."""

import httpx

from tests.support.servers import wait_for


class Api:
    def __init__(self, url):
        self.url = url
        self.env = {"PREFECT_API_URL": url}

    def find(self, what, **filters):
        return httpx.post(f"{self.url}/{what}/filter", json=filters, timeout=30).raise_for_status().json()

    def start(self, deployment, **fields):
        """Start a run as the UI's form does. A server that has just started may answer that its database is busy."""
        found = httpx.get(f"{self.url}/deployments/name/{deployment}", timeout=60).json()["id"]
        url = f"{self.url}/deployments/{found}/create_flow_run"
        wait_for(lambda: httpx.post(url, json=fields, timeout=60).is_success)

    def runs(self, name):
        return self.find("flow_runs", flow_runs={"name": {"any_": [name]}}, sort="START_TIME_ASC")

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

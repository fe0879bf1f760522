"""Prefect's UI under `shardmill serve`, in Chromium."""

import json
from collections import Counter

import httpx
import psutil
import pytest
from selenium.webdriver import Keys
from selenium.webdriver.common.by import By
from selenium.webdriver.support.wait import WebDriverWait

from tests.support.building import column, counting, number_ids, write
from tests.support.prefect_api import serving
from tests.support.servers import wait_for

pytestmark = pytest.mark.slow

TEXTS = counting([7] * 40)
STUCK_ONCE = """
import os, pathlib, time
def f(batch):
    mark = pathlib.Path(__file__ + ".pid")
    if not mark.exists():
        mark.write_text(str(os.getpid()))
        time.sleep(600)
    return batch
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("ui")


@pytest.fixture(scope="module")
def served(folder, numbers):
    write(folder / "in.jsonl", TEXTS)
    write(folder / "t.py", STUCK_ONCE)
    job = {"sources": "in.jsonl", "output": "single", "tokenizer": numbers, "run": {"workers": 1}}
    builds = {
        "text": {"sources": "in.jsonl", "output": "text", "encode": {"no_tokenize": True}},
        "tokens": {"sources": "text", "output": "tokens", "tokenizer": numbers, "read": {"transform": "t.py:f"}},
    }
    files = write(folder / "job.yaml", json.dumps(job)), write(folder / "both.yaml", json.dumps({"builds": builds}))
    with serving(*files, home=folder / "home") as api:
        yield api


class Page:
    def __init__(self, browser, api, path):
        self.browser = browser
        browser.set_window_size(1280, 1000)
        browser.get(api.url.removesuffix("api") + path)

    def find(self, xpath):
        """Return the last element that is shown, which is that of a dialog if one is open."""

        def shown(driver):
            return [element for element in driver.find_elements(By.XPATH, xpath) if element.is_displayed()]

        return WebDriverWait(self.browser, 60).until(shown)[-1]

    def fill(self, label, text):
        field = self.find(f"(//*[starts-with(normalize-space(text()), '{label}')])[1]/following::*[{_IS_FIELD}][1]")
        field.send_keys(Keys.CONTROL, "a")
        field.send_keys(text)

    def press(self, text, within=""):
        self.browser.execute_script(
            "arguments[0].click()", self.find(f"{within}//button[normalize-space() = '{text}']")
        )


_IS_FIELD = "self::input or self::textarea"


def retry(browser, api, run):
    page = Page(browser, api, f"runs/flow-run/{run['id']}")
    page.press("Retry")
    page.press("Retry", within="//*[contains(@class, 'p-modal')]")
    return api.ended(run, attempt=run["run_count"] + 1)


def test_the_form_refuses_a_secret_and_keeps_a_name_and_a_retry_has_one_tag(served, browser, folder):
    page = Page(browser, served, f"deployments/deployment/{served.deployment('build-dataset/job')['id']}/run")
    page.fill("Run Name", "train-llama")
    page.fill("source_options", '{"secret": "hunter2"}')
    page.press("Submit")
    page.find("//*[contains(text(), 'No secret')]")
    assert served.runs("train-llama") == []

    page.fill("source_options", '{"config_kwargs": {"signature_version": "s3v4"}, "token": "/keys/reader.json"}')
    page.press("Submit")
    (run,) = wait_for(lambda: served.runs("train-llama"), 60, 0.5)
    run = served.ended(run)
    assert (run["name"], run["state_type"], run["tags"]) == ("train-llama", "COMPLETED", ["published"])
    assert column(folder / "single") == number_ids(TEXTS)

    run = retry(browser, served, run)
    assert (run["name"], run["state_type"], run["tags"]) == ("train-llama", "COMPLETED", ["up to date"])


def test_the_form_takes_the_off_that_its_help_asks_for(served, browser):
    page = Page(browser, served, f"deployments/deployment/{served.deployment('build-dataset/job')['id']}/run")
    page.fill("Run Name", "without-a-rule")
    page.fill("Thresholds", '{"gopher_short_doc": "off"}')
    page.press("Submit")
    (run,) = wait_for(lambda: served.runs("without-a-rule"), 60, 0.5)
    assert run["parameters"]["curate"]["thresholds"] == {"gopher_short_doc": "off"}
    served.ended(run)


def test_a_workflow_that_crashes_leaves_nothing_running_and_its_retry_finishes(served, browser, folder):
    run, mark = served.start("run-workflow/both"), folder / "t.py.pid"
    flow = psutil.Process(int(wait_for(lambda: mark.exists() and mark.read_text()))).parent()
    subflow = served.subflows(run)["tokens"]
    wait_for(
        lambda: served.of_run("task_runs", subflow)[1:] and "dashboard" in str(served.of_run("artifacts", subflow))
    )
    for process in [flow, *flow.children()]:
        process.kill()
    run = served.ended(run)
    assert (run["state_type"], served.ended(subflow)["state_type"]) == ("CRASHED", "CRASHED")
    assert "CRASHED" in {task["state_type"] for task in served.ended_tasks(subflow, 2)}
    wait_for(lambda: "dashboard" not in str(served.of_run("artifacts", subflow)), 30)

    run = retry(browser, served, run)
    assert (run["state_type"], served.arrows(run)) == ("COMPLETED", {("text", "tokens")})
    assert {name: found["tags"] for name, found in served.subflows(run).items()} == {
        "text": ["up to date"],
        "tokens": ["published"],
    }
    assert column(folder / "tokens") == number_ids(TEXTS)


def test_the_server_is_never_too_busy_to_take_a_run(served):
    later = {"type": "SCHEDULED", "state_details": {"scheduled_time": "2999-01-01T00:00:00Z"}}
    fields = {"state": later, "parameters": {"output": "/absent"}}
    url = f"{served.url}/deployments/{served.deployment('verify-dataset/manual')['id']}/create_flow_run"
    with httpx.Client(timeout=60) as client:
        statuses = Counter(client.post(url, json=fields).status_code for _ in range(500))
    assert statuses == {201: 500}

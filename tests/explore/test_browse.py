"""The pages, from the real command. The last tests open them in Chromium."""

import re
import subprocess
import sys
import threading
from contextlib import contextmanager
from html import unescape
from unittest.mock import patch

import httpx
import psutil
import pytest
from selenium.webdriver.common.by import By
from selenium.webdriver.support.wait import WebDriverWait

from shardmill.browse import background
from tests.support.building import ROOT, build, write
from tests.support.prose import page

ATTACK = '"><script>document.title="hacked"</script><img src=x onerror=alert(1)>{{ 7 * 7 }}'


@contextmanager
def browsing(url):
    command = [sys.executable, "-P", "-m", "shardmill", "browse", str(url), "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            address = re.search(r"http://\S+(?=/\.)", server.stdout.readline())[0]
            listening = [one.laddr.ip for one in psutil.Process(server.pid).net_connections() if one.status == "LISTEN"]
            assert listening == ["127.0.0.1"]
            yield address
        finally:
            server.terminate()


@pytest.fixture(scope="module")
def site(tmp_path_factory, gpt2):
    folder = tmp_path_factory.mktemp("site")
    texts = [f"{ATTACK} Grüße 🙂", *map(page, range(25)), f"{ATTACK} Grüße 🙂", "x" * 3000]
    records = [
        {"text": text, "url": f"https://a.example/{n}{ATTACK}", ATTACK[:30]: ATTACK} for n, text in enumerate(texts)
    ]
    source = write(folder / f"{ATTACK.replace('/', '')}.jsonl", records)
    code = write(folder / "code.py", "def size(texts): return list(map(len, texts))")
    build(source, folder / "clean", dedup="exact")
    options = {"keep": "url", "score": f"size={code}:size"}
    build(folder / "clean", folder / "out", gpt2, **options)
    build(
        [folder / "clean", write(folder / "b.jsonl", records[:1])],
        folder / "out",
        gpt2,
        dedup="exact",
        where="size < 2000",
        **options,
    )
    with browsing(folder / "out") as address:
        yield address


def crawl(address, *more):
    """Return the pages that links lead to, by their addresses. Of those of one kind, only a few are opened."""
    pages, waiting = {}, ["/", *more]
    with httpx.Client(base_url=address, follow_redirects=True, trust_env=False) as client:
        while waiting:
            path = waiting.pop(0)
            if path not in pages and sum(other.split("?")[0] == path.split("?")[0] for other in pages) < 5:
                response = client.get(path)
                while 'http-equiv="refresh"' in response.text:
                    response = client.get(path)
                assert response.status_code == 200, (path, response.text)
                pages[path] = response.text
                waiting += map(unescape, re.findall(r'<a [^>]*?href="([^"]*)"', response.text))
    return pages


def test_every_link_opens_and_no_record_becomes_markup(site):
    pages = crawl(site, str(httpx.URL("/search", params={"q": ATTACK})), "/fate?kind=line&q=b.jsonl:1")
    kinds = {path.split("?")[0] for path in pages}
    assert kinds == {
        "/",
        *(
            f"/{name}"
            for name in ["funnel", "dropped", "sources", "documents", "random", "row", "search", "fate", "diff"]
        ),
    }
    assert not any(re.search('<script|<img|(src|href)="http', text) for text in pages.values())
    showing_it = {path.split("?")[0] for path, text in pages.items() if "&lt;script&gt;" in text}
    assert showing_it >= {"/dropped", "/documents", "/row", "/search", "/fate"}


def test_it_only_reads_and_answers_only_to_its_own_name(site):
    with httpx.Client(base_url=site, trust_env=False) as client:
        assert client.get("/", headers={"Host": "evil.example"}).status_code == 400
        assert (
            "default-src 'none'" in client.get("/", headers={"Host": "localhost:9"}).headers["content-security-policy"]
        )
        assert client.post("/").status_code == 405
        for path in (
            "/?v=9",
            "/row?split=train&row=999",
            "/row?split=x&row=0",
            "/documents?start=-1",
            "/docs",
            "/../README.md",
        ):
            response = client.get(path)
            assert response.status_code in (400, 404) and "can&#39;t be shown" in response.text.replace("'", "&#39;")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["format_2/curated", "format_2/targets", "format_1/packed-split"])
def test_released_datasets_open(name):
    with browsing(ROOT / "tests/format" / name) as address:
        assert "<mark>1</mark>" in crawl(address, "/search?q=1")["/search?q=1"]


def test_the_trained_part_is_marked(tmp_path, small_smol):
    messages = [{"role": "user", "content": "Say it."}, {"role": "assistant", "content": "Grüße 🙂"}]
    build(
        write(tmp_path / "a.jsonl", [{"messages": messages}]), tmp_path / "out", small_smol, messages_column="messages"
    )
    with browsing(tmp_path / "out") as address:
        text = httpx.get(f"{address}/row?split=train&row=0", trust_env=False).text
    assert (
        unescape("".join(re.findall(r'(?s)<span title="[\d ]+" class="trained">(.*?)</span>', text)))
        == "Grüße 🙂<|im_end|>"
    )


def test_long_work_shows_its_progress_and_ends_when_no_one_waits():
    go_on, ended = threading.Event(), threading.Event()

    def work(on_progress):
        on_progress(1, 4)
        try:
            go_on.wait()
            on_progress(2, 4)
        finally:
            ended.set()
        return "done"

    jobs = background.Background()
    assert jobs.ask("key", work) == {"result": None, "progress": 0.25}
    with patch.object(background, "_SECONDS_UNWATCHED", 0):
        go_on.set()
        ended.wait()
    assert isinstance(jobs._work["key"].outcome.exception(), background.CancelledError)
    assert jobs.ask("key", work) == {"result": "done", "progress": None}


def wait_for(browser, selector):
    return WebDriverWait(browser, 60).until(lambda driver: driver.find_elements(By.CSS_SELECTOR, selector))


@pytest.mark.slow
def test_a_user_clicks_from_the_funnel_to_a_document_and_searches(site, browser):
    browser.get(site)
    browser.find_element(By.LINK_TEXT, "Funnel").click()
    wait_for(browser, "a.loss")[0].click()
    assert wait_for(browser, ".excerpt")[0].text == f"{ATTACK} Grüße 🙂"
    browser.find_element(By.LINK_TEXT, "row 0 of train").click()
    tokens = [span.get_attribute("textContent") for span in wait_for(browser, ".tokens span")]
    assert "".join(tokens) == f"{ATTACK} Grüße 🙂<|endoftext|>" and len(tokens) > 20
    browser.find_element(By.LINK_TEXT, "Search").click()
    wait_for(browser, "[name=q]")[0].send_keys("cript>docu\n")
    assert {mark.text for mark in wait_for(browser, "mark")} == {"cript>docu"}
    assert "hacked" not in browser.title


@pytest.mark.slow
@pytest.mark.parametrize("width", [1280, 375])
def test_no_page_is_wider_than_the_window_or_fetches_from_elsewhere(site, browser, width):
    size = {"width": width, "height": 800, "deviceScaleFactor": 1, "mobile": False}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", size)
    for path in crawl(site, "/search?q=the"):
        browser.get(site + path)
        assert browser.execute_script("return document.documentElement.scrollWidth") <= width, path
        fetched = browser.execute_script("return performance.getEntriesByType('resource').map(one => one.name)")
        assert fetched == [f"{site}/style.css"]

"""gs:// and abfs://, against their emulators."""

import os
import random
import secrets
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import shardmill
from shardmill.errors import DeniedError, MissingError, UsageError
from shardmill.format.manifest import list_versions
from shardmill.storage import Location, open_upload
from shardmill.tasks.build import publish
from shardmill.tasks.gc import collect_garbage
from shardmill.tasks.verify import verify
from tests.support import clouds
from tests.support.building import build, cli, column, counting, number_ids, write

TEXTS = counting([5] * 30)


@pytest.fixture(scope="module")
def google():
    with clouds.google() as state:
        yield state


@pytest.fixture(scope="module")
def azure():
    if not (program := os.environ.get("SHARDMILL_AZURITE")):
        pytest.skip("SHARDMILL_AZURITE must name the program azurite-blob, as in .ci/run")
    with clouds.azure(program):
        yield


@pytest.fixture(params=["google", pytest.param("azure", marks=pytest.mark.slow)])
def cloud(request):
    request.getfixturevalue(request.param)
    bucket = "gs://bucket" if request.param == "google" else "abfs://container"
    folder = Location(f"{bucket}/{secrets.token_hex(4)}")
    for number in range(3):
        write(folder / f"in/{number}/a b.jsonl", TEXTS[10 * number :][:10])
    return folder


def test_the_round_trip_and_gc(cloud, numbers):
    build(cloud / "in", output := cloud / "out", numbers, eos="none")
    assert build(f"{cloud}/in/*/*.jsonl", output, numbers, shard_size=150).manifest.version == 2
    assert not build(f"{cloud}/in/*/*.jsonl", output, numbers, shard_size=150).is_new
    assert collect_garbage(output, 1, delete=True).versions == [1]
    assert len((output / "data").walk()) == len(shardmill.Dataset(output.url).files)
    assert (verify(output).version, column(output)) == (2, number_ids(TEXTS))
    batches = shardmill.Stream(output.url, 3, shuffle=False)
    assert [ids for batch in batches for ids in batch["input_ids"].tolist()] == number_ids(TEXTS)


@pytest.mark.slow
def test_the_command_builds_there(cloud, numbers, prefect_api):
    cli("build", cloud / "in", "-o", cloud / "out", "--tokenizer", numbers, env={"PREFECT_API_URL": prefect_api})
    assert column(cloud / "out") == number_ids(TEXTS)


def test_two_builds_that_publish_at_once_get_a_version_each(cloud, numbers, monkeypatch):
    together, real = threading.Barrier(2), publish.encode_manifest

    def encode_manifest(manifest):
        if manifest.version == 1:
            together.wait(60)
        return real(manifest)

    monkeypatch.setattr(publish, "encode_manifest", encode_manifest)
    with ThreadPoolExecutor() as pool:
        builds = list(pool.map(lambda eos: build(cloud / "in", cloud / "out", numbers, eos=eos), ["auto", "none"]))
    assert sorted(built.manifest.version for built in builds) == list_versions(cloud / "out") == [1, 2]
    assert [len(column(cloud / "out", version=built.manifest.version)[0]) for built in builds] == [6, 5]


@pytest.mark.parametrize("size", [10, 1 << 18, 8 << 20, (17 << 20) + 5])
def test_an_upload_is_whole_or_absent(cloud, size):
    data = random.Random(0).randbytes(size)
    for name in ("commit", "discard"):
        upload = open_upload(cloud / name)
        for at in range(0, size, 1 << 20):
            upload.write(data[at : at + (1 << 20)])
        getattr(upload, name)()
    assert ((cloud / "commit").read() == data, (cloud / "commit").read_range(3, 9)) == (True, data[3:9])
    assert (cloud / "discard").stat() is None
    with pytest.raises(MissingError):
        (cloud / "discard").read()


def test_google_is_never_asked_about_the_bucket(google, numbers):
    write(Location("gs://bucket/top.jsonl"), TEXTS)
    build("gs://bucket/*.jsonl", "gs://bucket/out", numbers)
    assert Location("gs://bucket").stat() is None
    assert [path for _, path in google.requests if "/b/bucket/o" not in path] == []


@pytest.mark.parametrize("status", [401, 403])
def test_googles_refusals_are_not_retried(google, monkeypatch, caplog, status):
    monkeypatch.setattr(google, "refusal", status)
    file = Location("gs://bucket/file")
    for call in (file.read, file.walk, lambda: file.write(b"x")):
        google.requests.clear()
        with pytest.raises(DeniedError, match="credentials and permissions"):
            call()
        assert (len(google.requests), caplog.text) == (1, "")


@pytest.mark.parametrize(("scheme", "module", "extra"), [("gs", "gcsfs.core", "gcs"), ("abfs", "adlfs", "azure")])
def test_a_missing_driver_gives_the_command_that_installs_it(monkeypatch, scheme, module, extra):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(UsageError, match=rf"pip install '.\[{extra}\]'"):
        Location(f"{scheme}://elsewhere/file").read()

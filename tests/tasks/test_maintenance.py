"""verify, repair and gc."""

import time
from concurrent.futures import ThreadPoolExecutor

import msgspec
import pytest

import shardmill
from shardmill.errors import DatasetError, ShardmillError
from shardmill.format.lease import Holder, Lease
from shardmill.format.manifest import list_versions, read_manifest
from shardmill.storage import Location
from shardmill.storage.upload import abort_upload, unfinished_uploads
from shardmill.tasks.gc import collect_garbage
from shardmill.tasks.verify import verify
from tests.support.building import Recorder, build, column, counting, number_ids, write
from tests.support.servers import wait_for

TEXTS = counting([5] * 40)
STRAY = f"data/train/{'a' * 32}-{'b' * 12}-0.parquet"


@pytest.fixture
def run(tmp_path, place, numbers):
    source = write(tmp_path / "in.jsonl", TEXTS)
    return lambda **options: build(source, place, numbers, shard_size=240, **options)


def flip(url):
    data = bytearray(Location(url).read())
    data[40] ^= 1
    Location(url).write(bytes(data))


def test_verify_names_every_bad_file_and_repair_remakes_just_those(run, place):
    assert run().built == 5
    stream = shardmill.Stream(place.url, batch_size=4)
    expected = [batch["input_ids"].tolist() for batch in shardmill.Stream(place.url, batch_size=4)]
    next(iter(stream))
    verify(place)
    flipped, short, missing, sound, _ = shardmill.Dataset(place.url).files
    flip(flipped)
    Location(short).write(b"PAR1")
    Location(missing).delete()
    with pytest.raises(DatasetError, match="3 bad files") as raised:
        verify(place)
    assert [url in str(raised.value) for url in (flipped, short, missing, sound)] == [True, True, True, False]

    assert run(repair=True).built == 3
    assert verify(place).version == 2
    run(eos="none")
    resumed = shardmill.Stream(place.url, batch_size=4)
    resumed.load_state_dict(stream.state_dict())
    assert [batch["input_ids"].tolist() for batch in resumed] == expected[1:]


def test_repair_restores_the_index_and_the_tokenizer(run, place):
    manifest = run().manifest
    for file in (manifest.index, manifest.tokenizer.definition):
        flip((place / file.path).url)
        with pytest.raises(DatasetError, match=file.path):
            verify(place)
        assert run(repair=True).built == 0
        verify(place)


def test_gc_removes_only_what_no_kept_version_uses(run, place):
    run(eos="none")
    run()
    theirs = ["notes.txt", "data/train/mine.parquet", "manifests/backup.json"]
    for name in [*theirs, STRAY]:
        write(place / name, "x")
    before = place.walk()
    assert list(collect_garbage(place).files) == [STRAY]
    assert collect_garbage(place, 1).versions == [1]
    assert place.walk() == before

    collect_garbage(place, 1, delete=True)
    assert (list_versions(place), column(place), len((place / "data").walk())) == ([2], number_ids(TEXTS), 6)
    assert set(theirs) <= set(place.walk())
    verify(place)
    assert run().built == 0


def test_gc_aborts_only_its_own_abandoned_uploads(s3, tmp_path, numbers):
    root = Location(s3)
    build(write(tmp_path / "in.jsonl", TEXTS), s3, numbers)
    for key in (STRAY, "data/theirs.bin"):
        root.fs.call_s3("create_multipart_upload", Bucket=root.path, Key=key)
    collect_garbage(root, delete=True)
    left = dict(unfinished_uploads(root))
    assert left.keys() & {STRAY, "data/theirs.bin"} == {"data/theirs.bin"}
    abort_upload(
        root / "data/theirs.bin", left["data/theirs.bin"]
    )  # MinIO would list it to the tests of other buckets.


def test_gc_yields_to_a_live_build_but_not_to_a_dead_one(run, place):
    run()
    write(place / STRAY, "a shard in progress")
    with Lease(place, "build"), pytest.raises(ShardmillError, match="a build of"):
        collect_garbage(place, delete=True)
    assert (place / STRAY).stat()
    write(place / f"leases/build-{'0' * 12}.json", msgspec.json.encode(Holder("other", 1, None, time.time() - 1)))
    collect_garbage(place, delete=True)
    assert ((place / STRAY).stat(), (place / "leases").walk()) == (None, {})


def test_gc_deletes_nothing_if_a_kept_version_cannot_be_read(run, place):
    run()
    flip((place / read_manifest(place).index.path).url)
    before = place.walk()
    with pytest.raises(DatasetError):
        collect_garbage(place, delete=True)
    assert place.walk() == before


def test_a_build_waits_for_gc(run, place):
    reporter = Recorder()
    with ThreadPoolExecutor(1) as thread:
        with Lease(place, "gc"):
            running = thread.submit(run, reporter=reporter)
            wait_for(lambda: any("Waiting for the garbage collection" in note for note in reporter.notes))
            assert not (place / "receipts").walk()
        assert running.result().is_new

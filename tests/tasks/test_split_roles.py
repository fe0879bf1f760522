"""Every feature gives a split the same role, whatever the split's name and whichever container holds it."""

import random
import shutil
import zipfile

import pytest

from shardmill.format.splits import is_training
from shardmill.storage import Location
from shardmill.tasks.gc import collect_garbage
from tests.support.building import build, cli, column, counting, jsonl, number_ids, rows, write

TRAINING = counting([4] * 100)  # With its end token, each has five.
HELD_OUT = counting([4] * 10, start=1000)


def write_zip(path, members):
    path.parent.mkdir(exist_ok=True)
    with zipfile.ZipFile(path, "w") as archive:
        for name, texts in members.items():
            archive.writestr(name, jsonl(texts))
    return path


@pytest.mark.parametrize("name", ["train", "train_sft", "training", "sft_train", "Train.2", "en-train-v2"])
def test_these_are_trained_on(name):
    assert is_training(name)


@pytest.mark.parametrize("name", ["test_sft", "validation", "dev", "holdout", "constraints", "strain"])
def test_these_are_held_out(name):
    assert not is_training(name)


@pytest.mark.parametrize("options", [{}, {"dedup": "exact"}, {"pack": 10}])
@pytest.mark.parametrize("limit", [102, 500, 10_000])
def test_max_tokens_spares_the_held_out_members_of_a_zip(tmp_path, numbers, limit, options):
    members = {"test.jsonl": HELD_OUT[:3], "train.jsonl": TRAINING, "validation.jsonl": HELD_OUT[3:]}
    built = build(write_zip(tmp_path / "in.zip", members), tmp_path / "out", numbers, max_tokens=limit, **options)
    tokens = {name: split.tokens for name, split in built.manifest.splits.items()}
    assert tokens == {"test": 15, "train": min(limit // 5 * 5, 500), "validation": 35}


@pytest.mark.parametrize("options", [{}, {"dedup": "exact"}])
def test_an_archive_beyond_max_tokens_still_gives_its_held_out_members(tmp_path, numbers, options):
    write_zip(tmp_path / "in/a.zip", {"rows.jsonl": TRAINING[:50]})
    write_zip(tmp_path / "in/b.zip", {"rows.jsonl": TRAINING[50:70]})
    write_zip(tmp_path / "in/c.zip", {"train.jsonl": TRAINING[70:], "validation.jsonl": HELD_OUT})
    arguments = (tmp_path / "in", tmp_path / "out", numbers)
    build(*arguments, max_tokens=50, shard_size=800, **options)
    assert column(tmp_path / "out") == number_ids(TRAINING[:10])
    assert column(tmp_path / "out", split="validation") == number_ids(HELD_OUT)

    collect_garbage(Location(tmp_path / "out"), delete=True)
    again = build(*arguments, max_tokens=50, shard_size=800, **options)
    assert (again.is_new, again.built) == (False, 0)


@pytest.fixture
def sft_folder(tmp_path):
    write(tmp_path / "in/test_sft-00000-of-00001.jsonl", HELD_OUT)
    write(tmp_path / "in/train_sft-00000-of-00001.jsonl", TRAINING)
    return tmp_path / "in"


def test_validation_fraction_takes_the_same_records_from_train_sft_as_from_train(tmp_path, numbers, sft_folder):
    build(write(tmp_path / "plain.jsonl", TRAINING), tmp_path / "plain", numbers, validation_fraction=0.3)
    build(sft_folder, tmp_path / "out", numbers, validation_fraction=0.3)
    assert column(tmp_path / "out", split="validation") == column(tmp_path / "plain", split="validation")
    assert column(tmp_path / "out", split="train_sft") == column(tmp_path / "plain")
    assert column(tmp_path / "out", split="test_sft") == number_ids(HELD_OUT)


def test_validation_fraction_says_so_if_it_has_no_training_split_to_take_from(tmp_path, numbers):
    splits = {"everything": [write(tmp_path / "in.jsonl", TRAINING)]}
    (warning,) = build([], tmp_path / "out", numbers, splits=splits, validation_fraction=0.3).warnings
    assert "moved no record" in warning and "everything" in warning


def test_the_summary_and_inspect_show_the_training_split(tmp_path, numbers, sft_folder):
    assert "split='train_sft'" in build(sft_folder, tmp_path / "out", numbers).summary
    assert "/data/train_sft/" in cli("inspect", tmp_path / "out", "--files").stdout


@pytest.mark.parametrize("flags", [{}, {"messages_column": "messages"}])
def test_without_a_tokenizer_the_copies_of_a_conversation_share_their_split(tmp_path, flags):
    topics = random.Random(0).choices(range(100), k=600)
    records = [{"id": number, "messages": [{"role": "user", "content": str(n)}]} for number, n in enumerate(topics)]
    build(write(tmp_path / "in.jsonl", records), tmp_path / "out", validation_fraction=0.3, **flags)
    training, validation = ({topics[row["id"]] for row in rows(tmp_path / "out", s)} for s in ("train", "validation"))
    assert 15 < len(validation) < 45
    assert not training & validation


def test_without_a_tokenizer_a_nested_text_column_identifies_a_record(tmp_path):
    records = [{"id": number, "page": {"body": str(number % 100)}} for number in range(500)]
    build(write(tmp_path / "in.jsonl", records), tmp_path / "out", validation_fraction=0.3, text_column="page.body")
    training, validation = ({row["id"] % 100 for row in rows(tmp_path / "out", s)} for s in ("train", "validation"))
    assert validation and not training & validation


def test_without_a_tokenizer_a_text_that_is_not_kept_still_decides_the_split(tmp_path):
    with_text = [{"id": number, "text": str(number % 50)} for number in range(300)]
    without_text = [{"id": number} for number in range(300, 600)]
    source = write(tmp_path / "in.jsonl", with_text + without_text)
    build(source, tmp_path / "out", validation_fraction=0.3, keep=["id"])
    training, validation = (column(tmp_path / "out", "id", split=split) for split in ("train", "validation"))
    assert not {number % 50 for number in training if number < 300} & {n % 50 for n in validation if n < 300}
    assert 60 < sum(number >= 300 for number in validation) < 120


@pytest.mark.parametrize("container", ["folder", "zip"])
@pytest.mark.parametrize(
    "options",
    [
        {"dedup": "exact"},
        {"max_tokens": 4},
        {"transform": lambda batch: {"text": []} if batch["text"] == ["3"] else batch},
    ],
)
def test_a_split_of_which_nothing_is_left_gets_a_warning_on_every_run(tmp_path, numbers, container, options):
    texts = {"train": ["1 2", "3"], "train_sft": ["3"], "test": ["4"]}
    for split, records in texts.items():
        write(tmp_path / f"in/{split}-00000-of-00001.jsonl", records)
    source = shutil.make_archive(tmp_path / "a", "zip", tmp_path / "in") if container == "zip" else tmp_path / "in"
    for _ in range(2):
        warnings = build(source, tmp_path / "out", numbers, **options).warnings
        assert "No document is left of the split train_sft." in warnings

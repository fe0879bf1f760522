"""The properties that hold for every case, whichever features it has together."""

import re
import shlex
import shutil
from collections import Counter
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import count
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pyarrow.parquet as pq
import pytest
import yaml

import shardmill
from shardmill.options import make_job
from shardmill.storage import Location
from shardmill.tasks.plan.planner import make_plan
from shardmill.tasks.verify import verify
from tests.support.building import build, column, rows
from tests.support.exporting import export
from tests.support.looking import asked, examples
from tests.together import cases, containers, oracle, seeds
from tests.together.cases import HELD_OUT_SPLITS
from tests.together.trial import Trial
from tests.together.vocabulary import save_tokenizer

SLOW_SEEDS = [pytest.param(seed, marks=pytest.mark.slow) for seed in seeds.SLOW_SEEDS]
SEEDS = seeds.requested_seeds() or [*seeds.default_seeds(), *SLOW_SEEDS]


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return save_tokenizer(tmp_path_factory.mktemp("tokenizer"))


@pytest.fixture(scope="module", params=SEEDS, ids="seed{}".format)
def shared_trial(request, tmp_path_factory, tokenizer):
    return Trial(cases.draw(request.param), tmp_path_factory.mktemp(f"seed{request.param}-"), tokenizer)


@pytest.fixture
def trial(shared_trial):
    print(shared_trial.case.describe())  # pytest shows this with a failure.
    return shared_trial


# A first build


def test_the_rows_and_counts_are_the_oracles(trial):
    trial.check(trial.first_build, trial.first_output, trial.case.container)


@pytest.mark.slow
def test_every_other_container_gives_the_same_dataset(trial):
    """The oracle's answer differs only for the shuffled tar, whose files are read in another order."""
    for container in cases.CONTAINERS:
        if container != trial.case.container:
            print(f"Building from a {container}.")
            folder = trial.folder / container.replace(" ", "-")
            sources = containers.store(trial.case, container, folder)
            trial.check(trial.build(sources, folder / "out"), folder / "out", container)


# Later builds


def assert_equals_first_build(trial, built, output):
    assert trial.read(built, output) == trial.read(trial.first_build, trial.first_output)
    assert built.counts.documents == trial.first_build.counts.documents
    assert built.counts.tokens == trial.first_build.counts.tokens
    assert built.counts.all_rejected == trial.first_build.counts.all_rejected
    if "max_tokens" not in trial.case.options:  # Under that limit, the other counts depend on where reading stopped.
        assert built.counts == trial.first_build.counts
        assert built.manifest.funnel == trial.first_build.manifest.funnel
    verify(Location(output))


def assert_nothing_is_left_to_do(trial, sources, output):
    again = trial.build(sources, output)
    assert not again.is_new
    assert again.built == 0


def test_a_build_with_nothing_changed_publishes_nothing(trial):
    assert trial.first_build.is_new
    assert_nothing_is_left_to_do(trial, trial.sources, trial.first_output)


def test_a_build_after_an_edit_equals_a_first_build(trial):
    case = trial.case
    print(f"The edit: {cases.draw_edit(case)}.")
    folder = trial.folder / "edited"
    output = folder / "out"
    earlier = replace(case, files=cases.files_before_edit(case))
    trial.build(containers.store(earlier, case.container, folder), output)

    sources = containers.store(case, case.container, folder)
    built = trial.build(sources, output)
    assert_equals_first_build(trial, built, output)
    assert_nothing_is_left_to_do(trial, sources, output)


class Killed(Exception):
    pass


@contextmanager
def killed_after(writes):
    """Let so many small files be written or deleted. After that, as in a dead process, no more are."""
    calls = count()

    def mortal(method):
        def call(*arguments, **options):
            if next(calls) >= writes:
                raise Killed
            return method(*arguments, **options)

        return call

    methods = {name: mortal(getattr(Location, name)) for name in ("create", "write", "delete")}
    with patch.multiple(Location, **methods), suppress(Killed):
        yield


def test_a_build_after_kills_equals_a_first_build(trial):
    """Each try lives a little longer than the one before, until one finishes."""
    chance = trial.case.generator("kills")
    output = trial.folder / "killed"
    writes = chance.randint(1, 3)
    tries = 0
    built = None
    while built is None:
        print(f"Killing the build after {writes} writes.")
        with killed_after(writes):
            built = trial.build(trial.sources, output)
        writes += chance.randint(1, 6)
        tries += 1

    assert tries > 1, "the first try wasn't killed"
    assert_equals_first_build(trial, built, output)
    assert_nothing_is_left_to_do(trial, trial.sources, output)


def damage(path, chance):
    content = bytearray(path.read_bytes())
    how = chance.choice(["delete", "cut off", "flip a bit of"])
    print(f"The damage: {how} {path}.")
    if how == "delete":
        path.unlink()
    elif how == "cut off":
        path.write_bytes(content[: len(content) // 2])
    else:
        content[chance.randrange(len(content))] ^= 1
        path.write_bytes(content)


def test_a_repaired_dataset_equals_a_first_build(trial):
    chance = trial.case.generator("damage")
    split = chance.choice(sorted(trial.first_build.manifest.splits))
    output = shutil.copytree(trial.first_output, trial.folder / "damaged")
    damage(Path(chance.choice(shardmill.Dataset(str(output), split).files)), chance)
    for pattern in ("origins/*", "rejects/*", "curation/*.scan", "curation/*.fates.parquet"):
        paths = sorted(path for path in output.glob(pattern) if path.stat().st_size)  # A scan of no document is empty.
        if paths and chance.random() < 0.5:
            damage(chance.choice(paths), chance)

    built = trial.build(trial.sources, output, repair=True)
    assert built.is_new
    assert_equals_first_build(trial, built, output)
    assert_nothing_is_left_to_do(trial, trial.sources, output)


# What users are told to train on


def stored_training_splits(trial):
    return [split for split in trial.first_build.manifest.splits if split not in HELD_OUT_SPLITS]


def test_the_summary_says_to_read_a_training_split(trial):
    training = stored_training_splits(trial)
    for text in (trial.first_build.summary, trial.first_build.report):
        _, code = text.split("Read it with")
        named = re.findall(r"""split=['"](\w+)""", code) or ["train"]
        assert set(named) <= set(training) or not training, code


def splits_that_megatron_trains_on(settings):
    splits = set()
    flag = None
    for word in shlex.split(settings.replace("\\\n", " "), comments=True):
        if word.startswith("--"):
            flag = word
        elif flag in ("--data-path", "--train-data-path") and not word.isdecimal():  # A number is a weight.
            splits.add(Path(word).name.rpartition("-")[0])
    return splits


def splits_that_nanotron_trains_on(settings):
    splits = set()
    for stage in yaml.safe_load(settings)["data_stages"]:
        folders = stage["data"]["dataset"]["dataset_folder"]
        splits |= {Path(folder).name for folder in ([folders] if isinstance(folders, str) else folders)}
    return splits


def test_no_export_trains_on_a_held_out_split(trial):
    training = stored_training_splits(trial)
    can_be_exported = cases.is_tokenized(trial.case) and trial.case.shape not in ("preference", "target")
    if not can_be_exported or not training:
        return

    for to, splits_in in (("megatron", splits_that_megatron_trains_on), ("nanotron", splits_that_nanotron_trains_on)):
        settings = export(trial.first_output, trial.folder / to, to, tokens_only=True).settings
        assert splits_in(settings), settings
        assert splits_in(settings) <= set(training), settings

    # No setting tells nanoGPT what to train on. It reads train.bin.
    export(trial.first_output, trial.folder / "bin", "bin", tokens_only=True)
    for path in (trial.folder / "bin").glob("train.bin"):
        ids = np.fromfile(path, np.uint16).tolist()
        assert any(ids == np.concatenate(column(trial.first_output, split=split)).tolist() for split in training)


# What users are shown


def test_the_drops_that_are_listed_and_counted_by_source_are_the_funnels(trial):
    manifest, output = trial.first_build.manifest, trial.first_output
    funnel = Counter({(row.stage, loss.reason): loss.documents for row in manifest.funnel for loss in row.dropped})
    funnel.pop(("transform", "removed"), None)  # That is a net count.
    for flags in ([], ["--all"]):  # No case drops so many for one reason that its sample leaves any out.
        listed = [one for one in examples(output, *flags) if one["stage"] != "transform"]
        assert Counter((one["stage"], one["reason"]) for one in listed) == funnel
        has_texts = not flags or "keep_dropped" in trial.case.options
        assert all("id" in one for one in listed) == has_texts or not listed or "transform" in trial.case.options
    by_file = Counter()
    for group in asked("inspect", output, "--by", "file"):
        by_file.update({(loss["stage"], loss["reason"]): loss["documents"] for loss in group["dropped"]})
    assert {fate: by_file[fate] for fate in funnel} == funnel


@pytest.mark.slow
def test_the_fate_of_a_traced_row_leads_back_to_it(trial):
    output = trial.first_output
    for split, totals in trial.first_build.manifest.splits.items():
        row = trial.case.generator("traced").randrange(totals.rows)
        document = asked("trace", output, "--split", split, "--row", row)[0]["documents"][0]
        if document["place"].startswith("transformed"):
            continue
        findings = asked("fate", output, "--line", f"{document['files'][0]}:{document['place'].split()[-1]}")
        assert {"split": split, "row": row} in findings[-1]["rows"]


@pytest.mark.slow
def test_the_printed_job_and_an_export_give_the_same_rows(trial):
    first, again = trial.first_output, trial.folder / "again"
    splits = trial.first_build.manifest.splits
    (parameters,) = asked("inspect", first, "--job")
    assert build(plan=make_plan(make_job(parameters | {"output": str(again)}))).manifest.splits == splits
    (diff,) = asked("diff", first, again)
    assert (diff["options"], diff["added"], diff["removed"], diff["changed"]) == ({}, 0, 0, 0)
    export(first, trial.folder / "plain", "parquet")
    for split in splits:
        assert pq.read_table(trial.folder / "plain" / split).to_pylist() == rows(first, split)


# The draw itself


def test_the_default_seeds_cover_every_combination():
    assert seeds.uncovered(seeds.default_seeds()) == []


@pytest.mark.parametrize(
    "name", [option.name for option in cases.OPTIONS if option.name not in ("shard_size", "keep_dropped")]
)
def test_each_option_changes_the_rows_of_some_default_case(name):
    def expected_rows(case):
        records = [record for file in case.files for record in file.records if record != cases.BROKEN]
        every_other = {oracle.identity(case, record) for record in records[::2]}
        return oracle.expect(case, case.files, oracle.Fates(every_other, every_other)).splits

    def matters(case):
        others = {option: value for option, value in case.options.items() if option != name}
        return expected_rows(case) != expected_rows(replace(case, options=others))

    assert any(matters(cases.draw(seed)) for seed in seeds.default_seeds() if name in seeds.traits(seed))

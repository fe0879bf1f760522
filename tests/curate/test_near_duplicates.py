"""--dedup near, where different documents have much in common."""

import random
from unittest.mock import patch

import pytest

from shardmill.options.budget import Budget
from shardmill.tasks.plan import preview
from shardmill.tasks.plan.prepare import prepare
from tests.support.building import build, column, job, write
from tests.support.looking import examples
from tests.support.prose import edited, words


def text(seed, count):
    return " ".join(words(seed, count))


def kept(tmp_path, records, **options):
    records = [(r if isinstance(r, dict) else {"text": r}) | {"id": n} for n, r in enumerate(records)]
    build(write(tmp_path / "in.jsonl", records), tmp_path / "out", dedup="near", keep="id", **options)
    return set(column(tmp_path / "out", "id"))


@pytest.mark.parametrize(("own_words", "most_lost"), [(150, 0.001), (100, 0.01)], ids=["0.5", "0.6"])
def test_a_family_of_pages_stays_and_copies_within_it_go(tmp_path, own_words, most_lost):
    pages = [f"{text(f'site {n // 1000}', 304)} {text(n, own_words)}" for n in range(3000)]
    changed = (300 + own_words) * 7 // 100  # That gives a similarity of 0.87.
    copies = [f"{page.rsplit(' ', changed)[0]} {text(-n - 1, changed)}" for n, page in enumerate(pages)]
    left = kept(tmp_path, pages + copies)
    assert sum(n not in left for n in range(3000)) < 3000 * most_lost
    assert sum(n in left for n in range(3000, 6000)) <= 3000 * 0.02

    (row,) = preview.sample_curation(prepare(job(tmp_path / "in.jsonl", "", dedup="near"))).funnel
    assert row.documents_in < 6000 or row.documents_out == len(left)


def turns(*texts):
    return [{"role": ("user", "assistant")[n % 2], "content": content} for n, content in enumerate(texts)]


DIALOGUE = turns(text("a", 300), text("b", 600), text("c", 20))
OPENING = "Let us think about this step by step, and check each part of it."
COMPLETION = {"prompt_column": "prompt", "completion_column": "completion"}
SIDES = {"chosen_column": "chosen", "rejected_column": "rejected"}
SHAPES = {
    "completion": (COMPLETION, lambda own: {"prompt": text("a", 900), "completion": own}),
    "after a dialogue": (COMPLETION, lambda own: {"prompt": DIALOGUE, "completion": turns("", own)[1:]}),
    "last turn": ({"messages_column": "messages"}, lambda own: {"messages": DIALOGUE + turns("", own)[1:]}),
    "rejected": (
        SIDES | {"prompt_column": "prompt"},
        lambda own: {"prompt": text("a", 300), "chosen": text("b", 900), "rejected": own},
    ),
    "within both sides": (
        SIDES,
        lambda own: {side: f"{text('a', 900)} {side} {own}" for side in ("chosen", "rejected")},
    ),
    "target": ({"target_column": "summary"}, lambda own: {"text": text("a", 900), "summary": own}),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_records_match_only_if_each_trained_text_does(tmp_path, shape):
    options, make = SHAPES[shape]
    answers = [f"{OPENING} {text(n, 60)}" for n in range(200)]
    left = kept(tmp_path, [make(answer) for answer in [*answers, *map(edited, answers)]], **options)
    assert left == set(range(200))


def test_sides_that_change_places_are_no_copy(tmp_path):
    sides = [text("a", 100), text("b", 100)]
    records = [{"prompt": text("c", 900), "chosen": one, "rejected": other} for one, other in (sides, sides[::-1])]
    assert kept(tmp_path, records, prompt_column="prompt", **SIDES) == {0, 1}


@pytest.mark.slow
def test_rounds_of_sorting_compare_the_same_pairs(tmp_path):
    """Each text is a window on one long run of words, so whether it goes depends on which text it is compared with."""
    rng = random.Random(0)
    run = words("run", 260)
    texts = [" ".join(run[start : start + 100]) for start in rng.choices(range(160), k=250)]
    source, results = write(tmp_path / "in.jsonl", texts), []
    for name, shard_size, sort_size in (("a", 10**6, 10**7), ("b", 9000, 900)):
        with patch.object(Budget, "sort_size", sort_size), patch("shardmill.dedup.matchers._RUN_ENTRIES", 1):
            built = build(source, tmp_path / name, dedup="near", shard_size=shard_size, validation_fraction=0.3)
        near = examples(tmp_path / name, "--reason", "near")  # An exact copy may name any earlier one.
        originals = {one["position"]: one["repeats"]["position"] for one in near}
        results.append([column(tmp_path / name, "text", split="validation"), built.manifest.funnel, originals])
    assert results[0][:2] == results[1][:2]
    in_both = results[0][2].keys() & results[1][2].keys()
    assert len(in_both) > 10 and all(results[0][2][line] == results[1][2][line] for line in in_both)

"""--decontaminate."""

import json
import string
import textwrap
import unicodedata

import pyarrow as pa
import pyarrow.parquet
import pytest

from shardmill.errors import UsageError
from tests.support.building import build, column, write
from tests.support.crawls import funnel_of
from tests.support.prose import han, page, sentence, words

PAGE = page(0)
LINES = PAGE.split("\n")


def left_of(tmp_path, texts, evals, **options):
    build(write(tmp_path / "in.jsonl", [*texts, PAGE]), tmp_path / "out", decontaminate=str(evals), **options)
    return column(tmp_path / "out", "text")[:-1]


RECITED = [
    " ".join(map(str, range(1, 60))),
    " ".join(map(str, range(2024, 1990, -1))),
    " ".join(map(str, range(0, 200, 10))),
    " ".join(f"Page {n:02}" for n in range(1, 20)),
    " ".join(string.ascii_uppercase),
    "January February March April May June July August September October November December",
    "0 " * 30,
    "中华人民共和国国民经济和社会发展"[:14],
]


@pytest.mark.parametrize("recited", RECITED, ids=lambda text: ascii(text[:12]))
def test_what_anyone_would_recite_is_no_match_but_the_item_is(tmp_path, recited):
    item = f"{sentence(1)} {recited} {sentence(2)}"
    evals = write(tmp_path / "evals.jsonl", [{"question": item, "answer": recited}])
    clean = f"{sentence(3)} {recited} {sentence(4)}"
    assert left_of(tmp_path, [clean, f"{sentence(5)} {item}"], evals) == [clean]


QUESTION = "Which mill grinds rye?"
CHOICES = ["The old one", "Neither mill", "The one at Elm", "Both"]
LETTERED = dict(zip("ABCD", CHOICES, strict=True))
URL = "https://en.mills.example/wiki/List_of_mills_that_grind_rye"
ITEMS = {
    "list": {"choices": CHOICES, "id": "q1", "question": QUESTION, "answer": 2},
    "labelled lists": {"question": QUESTION, "choices": {"label": list(LETTERED), "text": CHOICES}},
    "objects": {"question": {"stem": QUESTION, "choices": [{"label": k, "text": v} for k, v in LETTERED.items()]}},
    "with labels": {"question": QUESTION, "choices": [f"{k}) {v}" for k, v in LETTERED.items()], "source": URL},
    "by letter": {"question": QUESTION, "options": LETTERED},
    "with scores": {"input": QUESTION, "target_scores": dict.fromkeys(CHOICES, 0)},
    "columns": {"question": QUESTION, **LETTERED, "answer": "C"},
    "in a cell": {"question": QUESTION, "choices": json.dumps(CHOICES)},
}


@pytest.mark.parametrize("form", [*ITEMS, "csv"])
def test_a_short_question_matches_with_its_choices(tmp_path, form):
    if form == "csv":
        evals = write(tmp_path / "evals.csv", ",".join([QUESTION, *CHOICES, "C"]))
    else:
        evals = write(tmp_path / "evals.jsonl", [ITEMS[form]])
    copies = [
        "\n".join([QUESTION, *CHOICES]),
        f"Question 7: {QUESTION} " + " ".join(f"({letter.lower()}) {choice}" for letter, choice in LETTERED.items()),
        f"{QUESTION}\nOptions:\n" + "\n".join(f"{n}. {choice}" for n, choice in enumerate(CHOICES, 1)) + "\nAnswer: 3",
    ]
    clean = [f"See {URL}", f"{QUESTION} {CHOICES[0]}, I think.", "\n".join(["Which mill is for sale?", *CHOICES])]
    assert left_of(tmp_path, copies + clean, evals) == clean


CARD = """---
configs:
- {config_name: easy, default: true, data_files: easy/*}
- {config_name: hard, data_files: hard/*}
---
"""


def test_every_file_of_a_folder_counts_and_has_its_own_reason(tmp_path):
    items = {"easy/test.jsonl": [sentence(1)], "hard/test.jsonl": [sentence(2)], "hard/test.csv": f"q\n{sentence(3)}"}
    items |= {"more.md": sentence(4), "tasks/one.py": f"# {sentence(5)}", "metadata.json": json.dumps([sentence(6)])}
    others = {"README.md": CARD + sentence(7), "bench.py": f"# {sentence(8)}", "figure.png": b"\x89PNG\0\0"}
    for name, content in (items | others).items():
        write(tmp_path / "bench" / name, content)
    source = write(tmp_path / "in.jsonl", list(map(sentence, range(1, 9))))
    built = build(source, tmp_path / "out", decontaminate=str(tmp_path / "bench"))
    assert funnel_of(built) == {"decontaminate": (8, 2, dict.fromkeys(items, 1))}
    assert "bench.py, figure.png" in built.notes[0]

    both = [str(tmp_path / "bench" / name) for name in ("easy", "hard/test.jsonl")]
    built = build(source, tmp_path / "out", decontaminate=both)
    assert funnel_of(built)["decontaminate"][2] == {"easy/test.jsonl": 1, "hard/test.jsonl": 1}


ITEM = "The miller's café, by the river, sells rye and wheat on Sundays"
TABLES = {
    "one column with commas": (f"question\n{ITEM}\n", {}),
    "no header, and commas": (f"{ITEM}\nYes, we do, thanks\n", {}),
    "a title": (f'Test set\nid,question,answer\n1,"{ITEM}",yes\n2,Why?,no\n', {}),
    "uneven rows": (f'id,question,answer\n1,"{ITEM}"\n2,Why?,no,really\nTotal\n', {}),
    "a stray quote": (f'id\tquestion\n1\t"Why?\n2\t{ITEM}\n', {}),
    "spaces after commas": (f'id, question\n1, "{ITEM}"\n', {}),
    "a sep line": (f"sep=^\nid^question\n1^{ITEM}\n", {}),
    "from Excel": (f"id;question\r\n1;{ITEM}\r\n".encode("cp1252"), {"encoding": "cp1252"}),
    "the sources' encoding is not its own": (f"id;question\n1;{ITEM}\n", {"encoding": "cp1252"}),
}


@pytest.mark.parametrize("form", TABLES)
def test_a_csv_file_that_could_be_a_source_is_a_test_set(tmp_path, form):
    content, options = TABLES[form]
    assert left_of(tmp_path, [f"See: {ITEM}."], write(tmp_path / "evals.csv", content), **options) == []


def test_a_shared_run_of_13_words_or_a_whole_short_item_is_contamination(tmp_path):
    long, short, tiny, chinese = words("long", 30), words("short", 8), words("tiny", 7), han(1, 40)
    marked = "Die große Straße isn't a well-known café for all who go there"
    items = [{"q": " ".join(long), "choices": [{"a": " ".join(short)}, " ".join(tiny)]}, {"q": chinese}, {"q": marked}]
    found = [
        ", ".join(long[17:]).upper(),
        "\n".join(short) + "?",
        chinese[5:10] + "，" + chinese[10:31],
        unicodedata.normalize("NFD", marked.upper().replace("'", "’")),
        marked.replace("'", "").replace("-", ""),
        marked.replace("'", " ").replace("-", " "),
    ]
    clean = [" ".join(long[3:15]), " ".join(short[:7]), " ".join(tiny), chinese[:25], " ".join(long[-6:] + short[:7])]
    texts = [f"{sentence(n)} {text} {sentence(-n - 1)}" for n, text in enumerate(found + clean)] + found[:2]
    evals = write(tmp_path / "evals.jsonl", items)
    built = build(source := write(tmp_path / "in.jsonl", texts), tmp_path / "out", decontaminate=str(evals))
    assert column(tmp_path / "out", "text") == texts[len(found) : -2]
    assert "4 texts" in built.notes[0] and "1 text of under 8 words" in built.notes[0]
    write(evals, items[1:])
    assert build(source, tmp_path / "out", decontaminate=str(evals)).counts.dropped == 4


@pytest.mark.parametrize(
    "name",
    [
        *("evals.csv", "headless.csv", "evals.json", "evals.txt", "evals.parquet", "binary.parquet", "list.json"),
        *("rows.json", "keys.json", "strings.jsonl", "wrapped.txt", "folder"),
    ],
)
def test_test_items_come_in_any_format(tmp_path, name):
    items, path = [sentence("1 2"), sentence("2 5")], tmp_path / name
    contents = {
        "evals.csv": "id;question\r\n" + "".join(f'{n};"{item}"\r\n' for n, item in enumerate(items)),
        "headless.csv": "".join(f"{item},yes,no,A\n" for item in items),
        "evals.json": json.dumps({"data": [{"qas": [{"question": item} for item in items]}]}),
        "evals.txt": "\n".join(items).encode("utf-16"),
        "list.json": json.dumps(items, indent=1),
        "rows.json": json.dumps([[item, 3] for item in items]),
        "keys.json": json.dumps(dict.fromkeys(items, "3")),
        "strings.jsonl": "\n".join(map(json.dumps, items)),
        "wrapped.txt": "\n\n".join(textwrap.fill(item, 25) for item in items),
    }
    if name in contents:
        write(path, contents[name])
    elif name == "folder":
        write(path / "a.jsonl", items[:1])
        write(path / "b.txt", items[1])
    elif name == "binary.parquet":
        pa.parquet.write_table(pa.table({"q": [item.encode() for item in items], "image": [b"\xff"] * 2}), path)
    else:
        pa.parquet.write_table(pa.table({"id": [1], "turns": [[{"content": item} for item in items]]}), path)
    build(write(tmp_path / "in.jsonl", list(map(page, range(4)))), tmp_path / "out", decontaminate=str(path))
    assert column(tmp_path / "out", "text") == [page(0), page(3)]


def test_test_items_that_would_be_missed_are_an_error(tmp_path):
    source = write(tmp_path / "in.jsonl", [PAGE])
    for content, message in [(f'{{"q": "{LINES[0]}"}}\n{{"q": broken\n', "line 2"), (["yes", "no"], "8 words")]:
        with pytest.raises(UsageError, match=message):
            build(source, tmp_path / "out", decontaminate=str(write(tmp_path / "evals.jsonl", content)))


def test_a_held_out_split_is_not_contaminated_by_itself(tmp_path):
    test = write(tmp_path / "test.jsonl", [LINES[0]])
    splits = {"test": [str(test)], "validation": [str(write(tmp_path / "validation.jsonl", [PAGE]))]}
    built = build(write(tmp_path / "in.jsonl", [PAGE, page(1)]), tmp_path / "out", splits=splits, decontaminate=test)
    assert column(tmp_path / "out", "text") == [page(1)]
    assert column(tmp_path / "out", "text", split="test") == [LINES[0]]
    assert built.warnings == ["No document is left of the split validation."]

"""Generate the folders of Hub datasets. Each record's text says which file it came from."""

import csv
import io
import json

import pyarrow as pa
import yaml

from tests.support.building import jsonl, write
from tests.support.files import parquet

GIT_ATTRIBUTES = "*.parquet filter=lfs diff=lfs merge=lfs -text\n"
FOLDERS = ["", "", "", "data/", "data/", "data/more/", "en/", "train/", "dev/", "a_test/", "Test/", ".old/", "__tmp/"]
STEMS = [
    *("train", "training", "test", "valid", "val", "dev", "eval", "validation", "Train", "contest", "train_sft"),
    *("sft", "holdout", "part", "all", "wiki.train", "set_dev", "x1test", "more", ".draft"),
]
NUMBERINGS = ["", "", "", "-1", "-00000-of-00002", "-00001-of-00002", "-00000-of-00001-3fa9"]
GLOBS = ["data/*", "data/**", "*.{}", "**/*.{}", "*/*", "data/train*", "en/*.{}", "**/[a-h]*", ".old/*", "./*e*.{}"]
TEXTS = ['a "quoted" word', '"opens with one', "a, b; c | d", "back\\slash", "café", "# no comment", "plain"]


def content(suffix, texts):
    if suffix == "parquet":
        return parquet(pa.table({"text": texts}))
    return {"jsonl": jsonl(texts), "txt": "\n".join(texts), "csv": "\n".join(["text", *texts])}[suffix]


def write_card(folder, fields, name="README.md"):
    text = yaml.safe_dump(fields)
    write(folder / name, f"---\n{text}---\n# A dataset\n" if name == "README.md" else text)


def write_files(folder, rng):
    """Write some files, mostly of one kind. Return their paths, and that kind's suffix."""
    suffixes = ["jsonl", "parquet", "txt", "csv"]
    suffix = rng.choice(suffixes)
    folders = rng.sample(FOLDERS, rng.randint(1, 3))
    stems = {rng.choice(folders) + rng.choice(STEMS) + rng.choice(NUMBERINGS) for _ in range(rng.randint(1, 7))}
    names = []
    for stem in sorted(stems):
        own_suffix = suffix if rng.random() < 0.85 else rng.choice(suffixes)
        names.append(f"{stem}.{own_suffix}")
        write(folder / names[-1], content(own_suffix, [f"{names[-1]} {row}" for row in range(2)]))
    write(folder / ".gitattributes", GIT_ATTRIBUTES)
    write(folder / rng.choice(["prepare.py", "data/sums.md5", "notes.yaml"]), "no data")
    return names, suffix


def with_any_names(folder, rng):
    write_files(folder, rng)
    return {}


def with_configs(folder, rng):
    """Return the options that the job needs."""
    names, suffix = write_files(folder, rng)

    def path():
        absent = f"absent.{suffix}"
        return rng.choices([rng.choice(names), rng.choice(GLOBS).format(suffix), absent], weights=[10, 8, 1])[0]

    splits = rng.sample(["train", "test", "holdout"], rng.randint(1, 2))
    files = rng.choice(
        [
            {"data_files": path()},
            {"data_files": [path(), path()]},
            {"data_files": [{"split": split, "path": rng.choice([path(), [path(), path()]])} for split in splits]},
            {"data_dir": rng.choice(names).rpartition("/")[0]},
            {"data_dir": rng.choice(names).rpartition("/")[0], "data_files": f"*.{suffix}"},
        ]
    )
    card = rng.choice(["README.md", ".huggingface.yaml"])
    if card != "README.md":
        write_card(folder, {"configs": [{"config_name": "overridden", "data_files": "*"}]})
    write_card(folder, {"configs": [{"config_name": rng.choice(["default", "only"]), **files}]}, card)
    return {}


def with_csv_settings(folder, rng):
    delimiter = rng.choice([",", ";", "\t", "|", "~"])
    has_quotes = rng.random() < 0.5
    encoding = rng.choice(["utf-8", "latin-1", "cp1252"])
    texts = [text for text in rng.choices(TEXTS, k=40) if has_quotes or delimiter not in text]
    rows = [["id", "text"], *([f"n{number}", text] for number, text in enumerate(texts))]
    settings = {rng.choice(["sep", "delimiter"]): delimiter, "quoting": 0 if has_quotes else 3, "encoding": encoding}
    settings |= rng.choice([{}, {"usecols": ["text"]}, {"features": [{"name": "text", "dtype": "string"}]}])
    options = {"shard_size": rng.choice([300, 10**6])}
    if rng.random() < 0.3:
        settings["column_names"] = options["columns"] = rows.pop(0)
    sink = io.StringIO()
    if has_quotes:
        csv.writer(sink, delimiter=delimiter).writerows(rows)
    else:
        sink.writelines(delimiter.join(row) + "\n" for row in rows)
    write(folder / "rows.csv", sink.getvalue().encode(encoding))
    write_card(folder, {"configs": [{"config_name": "default", "data_files": "rows.csv", **settings}]})
    return options


def with_parquet_settings(folder, rng):
    columns = {
        "text": [f"text {number}" for number in range(60)],
        "lang": rng.choices(["en", "de", None], k=60),
        "score": rng.choices([0, 1, 2, 3, None], k=60),
    }
    conditions = [["lang", "==", "en"], ["lang", "in", ["de", "en"]], ["score", ">", 1], ["score", "not in", [3]]]
    groups = [rng.sample(conditions, rng.randint(1, 2)) for _ in range(2)]
    settings = {"filters": rng.choice([groups, groups[0]])} | rng.choice([{}, {"columns": ["text", "score"]}])
    write(folder / "rows.parquet", parquet(pa.table(columns), rows=7))
    write_card(folder, {"configs": [{"config_name": "default", "data_files": "rows.parquet", **settings}]})
    return {"shard_size": rng.choice([1500, 10**6])}


def with_json_field(folder, rng):
    keys = ["data", "rows", "mine"]
    tables = {key: [{"text": f"{key} {number}"} for number in range(rng.randint(1, 4))] for key in keys}
    write(folder / "rows.json", json.dumps({"version": 1, **tables}, indent=rng.choice([None, 1])))
    write_card(folder, {"configs": [{"config_name": "default", "data_files": "rows.json", "field": rng.choice(keys)}]})
    return {}

"""--language and --filter, and the funnel."""

import json
import subprocess
import sys

import pyarrow as pa
import pytest

from shardmill.curate.filters import apply_filter
from shardmill.errors import ShardmillError, UsageError
from shardmill.options import CurateOptions
from shardmill.options.job_file import load_job_file
from shardmill.options.thresholds import THRESHOLDS
from shardmill.tasks.plan import preview
from shardmill.tasks.plan.prepare import prepare
from tests.support.building import build, cli, column, job, rows, write
from tests.support.prose import CHINESE, ENGLISH, GERMAN, han, page, sentence, words

PAGE = page(0)
LINES = PAGE.split("\n")


def judge(name, text, **thresholds):
    """Return the rule that a text fails, or else the text as the filter leaves it."""
    options = CurateOptions(filter=name, thresholds=thresholds)
    (reason,), _, edited = apply_filter(name, options.thresholds, pa.array(["before", text, "after"])[1:2])
    if reason:
        return list(THRESHOLDS[name])[reason - 1]
    return text if edited is None else edited[0].as_py()


def repeating(size, times, filler):
    """One line, in which a run of words comes so many times between others."""
    run = words("run", size)
    return "the of " + " ".join(word for time in range(times) for word in (*words(time, filler), *run))


BREAKING = {
    "gopher": {
        "gopher_short_doc": page(0, 4) + " one" + " ," * 9,
        "gopher_long_doc": " ".join(["the", "of", *words(0, 99_999)]),
        "gopher_below_avg_threshold": "to be " * 30,
        "gopher_above_avg_threshold": " ".join(word * 3 for word in PAGE.split()),
        "gopher_too_many_hashes": PAGE + " #tag" * 20,
        "gopher_too_many_ellipsis": "so... and… " * 12 + PAGE,
        "gopher_too_many_bullets": "\r\n".join(f"  • {line}" for line in LINES),
        "gopher_too_many_end_ellipsis": "\n".join([*LINES[:8], *(f"{line}.. " for line in LINES[8:])]),
        "gopher_below_alpha_threshold": PAGE.replace(" the ", ", (the) "),
        "gopher_enough_stop_words": PAGE.replace(" of ", " Of "),
        "dup_para_frac": "\n\n".join([PAGE, "Menu", "Menu"]),
        "dup_para_char_frac": "\n\n".join([page(1, 4), *LINES[:6], page(1, 4)]),
        "dup_line_frac": PAGE + "\nMenu" * 8,
        "dup_line_char_frac": "\n".join([" ".join(LINES[:4]), *LINES[4:], " ".join(LINES[:4])]),
        "top_2_gram": repeating(2, 20, 5),
        "top_3_gram": repeating(3, 20, 9),
        "top_4_gram": repeating(4, 20, 15),
        "duplicated_5_n_grams": repeating(20, 2, 25),
        "duplicated_10_n_grams": repeating(10, 2, 30),
    },
    "fineweb": {
        "empty": " \n\t\n",
        "line_punct_ratio": PAGE.replace(".", ". "),
        "short_line_ratio": "\n".join([LINES[0], "Él dijo que sí, y se fue allá.", "No.", "Why?"]),
        "char_dup_ratio": PAGE + "\nRead more about it." * 2,
        "list_ratio": PAGE.replace("\n", "\n" * 5),
    },
    "c4": {
        "lorem_ipsum": PAGE + "\nIt says Lorem IPSUM here.",
        "curly_bracket": PAGE + "\nIt has a { in it.",
        "too_few_sentences": "\n".join([*LINES[:3], "Ask Dr. Who... or Mr. No about the U.S. army."]),
    },
}


@pytest.mark.parametrize(("name", "reason"), [(name, reason) for name in BREAKING for reason in BREAKING[name]])
def test_a_rule_drops_what_breaks_it_unless_it_is_switched_off(name, reason):
    assert judge(name, PAGE) == PAGE
    assert judge(name, BREAKING[name][reason]) == reason
    assert judge(name, BREAKING[name][reason], **{reason: "off"}) != reason


@pytest.mark.parametrize("line_end", ["\r\n", "\r", "\r\r\n"])
def test_any_line_end_is_judged_as_a_line_feed(line_end):
    for name, texts in BREAKING.items():
        for text in [PAGE, *texts.values()]:
            text = text.replace("\r", "")
            assert judge(name, text.replace("\n", line_end)).replace(line_end, "\n") == judge(name, text)


@pytest.mark.parametrize(
    "tokens",
    [
        "( Do|n't ) it|'s 10|km",
        '"|Well|-|known|,|" she|’ll say|...|so and/or|?|!',
        "$|3.50 1,000 12:30 50|% 1990|-|1995 U.S. Dr. end|.|Next",
        "https://a-b.example.org/c-d|. me@example.org|, up|/|down —|dash|—|here ©|2020",
    ],
)
def test_words_are_counted_as_spacy_counts_them(tokens):
    text, expected = tokens.replace("|", ""), tokens.replace("|", " ").split()
    share = sum(any(map(str.isalpha, word)) for word in expected) / len(expected)
    off = dict.fromkeys(THRESHOLDS["gopher"])
    assert judge("gopher", text, **off | {"gopher_below_alpha_threshold": share}) == text
    assert judge("gopher", text, **off | {"gopher_below_alpha_threshold": share + 0.001}) != text


def test_c4_takes_lines_and_citations_out():
    gone = ["Home", "Two words.", "It trails off...", "No full stop here", "Turn on JavaScript {now}."]
    gone += ["See our Privacy Policy.", f"A {'x' * 1001} word.", "It ends in a citation. [1]"]
    text = "\r\n".join(["[2] It’s 𝒶[1] fact[edit][] in 中文[citation needed][Edit].  ", *gone, *LINES[:4]])
    assert judge("c4", text) == "\n".join(["It’s 𝒶 fact in 中文[Edit].", *LINES[:4]])
    assert judge("c4", f"{PAGE}\nNo full stop here", no_terminal_punct=False) == f"{PAGE}\nNo full stop here"


@pytest.mark.parametrize("dedup", ["none", "near"])
def test_the_funnel_accounts_for_every_document_and_byte(tmp_path, gpt2, dedup):
    off = {"gopher_enough_stop_words": None}
    texts = [PAGE + "\nMenu", "Too short.", page(1) + "\nA { brace is here.", page(2), page(3)]
    source = write(tmp_path / "in.jsonl", [{"text": text, "id": n} for n, text in enumerate(texts)])
    evals = write(tmp_path / "evals.txt", sentence("2 3").upper())
    options = {"filter": "gopher, C4", "thresholds": off, "decontaminate": str(evals), "dedup": dedup}
    built = build(source, tmp_path / "out", gpt2, keep="id,text", max_rejected=0, **options)
    build(write(tmp_path / "clean.jsonl", [PAGE, page(3)]), tmp_path / "plain", gpt2)
    assert column(tmp_path / "out") == column(tmp_path / "plain")
    assert [(row["id"], row["text"]) for row in rows(tmp_path / "out")] == [(0, PAGE), (4, page(3))]
    sizes = list(map(len, texts))
    assert [
        (s.stage, s.documents_in, s.documents_out, s.bytes_in - s.bytes_out, [(x.reason, x.bytes) for x in s.dropped])
        for s in built.manifest.funnel[:3]
    ] == [
        ("gopher", 5, 4, sizes[1], [("gopher_short_doc", sizes[1])]),
        ("c4", 4, 3, sizes[2] + 5, [("curly_bracket", sizes[2])]),
        ("decontaminate", 3, 2, sizes[3], [("evals.txt", sizes[3])]),
    ]
    assert (built.counts.dropped, built.counts.rejected, built.manifest.funnel[0].bytes_in) == (3, 0, sum(sizes))
    assert "curly_bracket" in built.summary and "curly_bracket" in built.report
    shown = [json.loads(line) for line in cli("inspect", tmp_path / "out", "--dropped", "--json").stdout.splitlines()]
    assert [(one["reason"], one["position"]) for one in shown] == [
        ("gopher_short_doc", "line 2"),
        ("curly_bracket", "line 3"),
        ("evals.txt", "line 4"),
    ]
    assert shown[2]["evidence"]["passage"].startswith(sentence("2 3"))


def test_clean_text_is_stored_as_edited_or_the_job_is_refused(tmp_path):
    source = write(tmp_path / "in.jsonl", [{"Text": PAGE + "\nMenu", "page": {"body": PAGE + "\nMenu"}}])
    build(source, tmp_path / "all", filter="c4")
    assert column(tmp_path / "all", "Text") == [PAGE]
    build(source, tmp_path / "nested", filter="c4", text_column="page.body", keep="page.body")
    assert column(tmp_path / "nested", "page.body") == [PAGE]
    with pytest.raises(UsageError, match=r"--keep page\.body"):
        build(source, tmp_path / "out", filter="c4", text_column="page.body")
    with pytest.raises(UsageError, match='no column "body"'):
        build(source, tmp_path / "out", dedup="exact", text_column="body")


@pytest.mark.parametrize("dedup", ["none", "exact"])
def test_dropping_nearly_all_is_said_and_dropping_all_publishes_nothing(tmp_path, dedup):
    source = write(tmp_path / "in.jsonl", [han(n, 300) for n in range(20)])
    with pytest.raises(ShardmillError, match=r"(?s)every document was dropped.*gopher_short_doc.*spaces between"):
        build(source, tmp_path / "out", filter="gopher", dedup=dedup)
    assert not (tmp_path / "out/manifests").exists()
    built = build([source, write(tmp_path / "one.jsonl", [PAGE])], tmp_path / "out", filter="gopher", dedup=dedup)
    assert "dropped 20 of 21 documents" in built.warnings[0] and "spaces between words" in built.warnings[0]


def test_a_sample_ends_although_all_is_dropped(tmp_path):
    prepared = prepare(job(write(tmp_path / "in.jsonl", ["Too short."] * 400_000), "", filter="gopher"))
    assert 0 < preview.preview(prepared, 5).counts.read < 200_000
    (stage,) = preview.sample_curation(prepared).funnel
    assert 0 < stage.documents_in < 200_000 and stage.documents_out == 0


def test_preview_tries_a_job_files_thresholds(tmp_path):
    write(tmp_path / "in.jsonl", [page(1, 3), PAGE, PAGE, "Too short."])
    lines = "sources: in.jsonl\ncurate:\n  filter: gopher\n  dedup: exact\n  thresholds: {gopher_short_doc: 30}"
    config = write(tmp_path / "job.yaml", lines)
    done = cli("preview", "--config", config, "--no-tokenize", "--threshold", "top_4_gram=off", "--json")
    assert [json.loads(line)["text"] for line in done.stdout.splitlines()] == [page(1, 3), PAGE]
    shown = [line.split()[:3] for line in done.stderr.splitlines()]
    assert ["gopher", "4", "3"] in shown and ["dedup", "3", "2"] in shown


def test_languages_are_kept_by_code(tmp_path):
    menu = "Accueil Connexion Panier Contactez-nous "
    hebrew = "הנמל היה שקט באותו בוקר והדייגים הלכו לתקן את הרשתות שלהם"
    texts = [ENGLISH, GERMAN, CHINESE, "12345", f"{menu * 3}\0\x85\uffff{ENGLISH * 40}", hebrew]
    source = write(tmp_path / "in.jsonl", texts)
    built = build(source, tmp_path / "out", language="EN-us, german,he")
    assert column(tmp_path / "out", "text") == [texts[n] for n in (0, 1, 4, 5)]
    assert [loss.reason for loss in built.manifest.funnel[0].dropped] == ["unknown", "zh"]
    assert not build(source, tmp_path / "out", language=["de", "he", "en"]).is_new
    config = write(tmp_path / "job.yaml", "curate: {language: [no, sv], decontaminate: evals.csv}")
    options = CurateOptions(**load_job_file(config).parameters["curate"])
    assert (options.language, options.decontaminate) == (["no", "sv"], [str(tmp_path / "evals.csv")])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"language": "englsh"}, "English is en"),
        ({"filter": "gofer"}, "gopher, fineweb, c4"),
        ({"filter": "gopher", "thresholds": {"dup_line_fraction": 1}}, "Try dup_line_frac"),
        ({"filter": "gopher", "thresholds": {"dup_line_frac": 30}}, "a share from 0 to 1"),
        ({"filter": "gopher", "thresholds": {"list_ratio": 1}}, "a rule of fineweb"),
        ({"filter": "gopher", "thresholds": {"dup_line_frac": "0,2"}}, "a number such as 0.2"),
        ({"filter": "c4", "messages_column": "messages"}, "single text"),
        ({"decontaminate": "/no/such/evals.jsonl"}, "--decontaminate /no/such/evals.jsonl: .*doesn't exist"),
    ],
)
def test_mistakes_are_named(tmp_path, options, message):
    with pytest.raises(UsageError, match=message):
        build(write(tmp_path / "in.jsonl", [PAGE]), tmp_path / "out", **options)


SCRIPT = """
import sys
sys.modules.update(numba=None, pycld2=None, regex=None)
import shardmill.flows.worker
from tests.support.building import build
for options in ({}, {"dedup": "exact"}, {"dedup": "near"}, {"language": "en"}):
    try:
        print(build(*sys.argv[1:], **options).counts.rows)
    except shardmill.ShardmillError as error:
        print(str(error).rpartition(": ")[2])
"""


def test_the_extra_is_loaded_only_for_the_flags_that_need_it(tmp_path):
    command = [sys.executable, "-c", SCRIPT, write(tmp_path / "in.jsonl", [PAGE, PAGE]), tmp_path / "out"]
    assert subprocess.check_output(command, text=True).splitlines() == [
        "2",
        "1",
        *["pip install '.[curate]'"] * 2,
    ]

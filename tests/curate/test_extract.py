"""--extract, and the row of the funnel for a transform."""

import json
import shutil
import subprocess
import sys
import zipfile
from unittest.mock import patch

import pytest

from shardmill.curate import main_text
from shardmill.errors import ShardmillError, UsageError
from shardmill.storage import Location
from shardmill.tasks.verify import verify
from tests.support.building import build, cli, column, rows, write
from tests.support.crawls import funnel_of, html, lines_of, response
from tests.support.looking import examples
from tests.support.prose import CHINESE, edited, page


def texts_of(output):
    return [lines_of(text) for text in column(output, "text")]


@pytest.fixture
def crawl(tmp_path):
    responses = [
        response(html(page(1)), "https://a.example/1"),
        response(html("This page is gone."), status=404),
        response(b"", status=301),
        response(b"%PDF-1.4", content_type="application/pdf"),
        response("<html><body><script>run()</script></body></html>"),
        response(html(page(2)), "https://a.example/2", content_type=None),
        response(html(page(3)), "https://b.example/3", content_type="Application/XHTML+xml; charset=UTF-8"),
    ]
    return write(tmp_path / "crawl.warc.gz", b"".join(responses))


EXTRACTED = (7, 3, {"error_page": 2, "no_text": 1, "not_html": 1})


@pytest.mark.parametrize("library", ["auto", "trafilatura"])
def test_responses_become_their_main_text(tmp_path, crawl, library):
    built = build(crawl, tmp_path / "out", extract=library, max_rejected=0)
    assert texts_of(tmp_path / "out") == [page(1), page(2), page(3)]
    assert list(rows(tmp_path / "out")[0]) == ["text", "url", "date", "id", "language", "status", "content_type"]
    assert funnel_of(built) == {"extract": EXTRACTED}
    assert "https://example.org/: status 404, text/html" in [one["content"] for one in examples(tmp_path / "out")]
    assert not build(crawl, tmp_path / "out", extract=library).is_new


def test_pages_are_tokenized_as_their_text_is(tmp_path, crawl, gpt2):
    build(crawl, tmp_path / "text")
    build(tmp_path / "text", tmp_path / "in two builds", gpt2)
    build(crawl, tmp_path / "in one", gpt2, keep="url")
    assert column(tmp_path / "in one") == column(tmp_path / "in two builds")


def test_preview_shows_the_text_and_the_funnel(crawl):
    done = cli("preview", crawl, "--no-tokenize", "--json")
    assert lines_of(json.loads(done.stdout.splitlines()[0])["text"]) == page(1)
    assert ["error_page", "-2"] in [line.split()[:2] for line in done.stderr.splitlines()]


FRENCH = "L’été, le café près du moulin coûte très cher : “déjà 3 €”, dit Hélène à son frère aîné."


@pytest.mark.parametrize(
    ("text", "encoding", "head", "content_type"),
    [
        ("It’s", "utf-8", "", "text/html"),
        (FRENCH, "utf-8-sig", '<meta charset="iso-8859-1">', "text/html"),
        (FRENCH, "utf-16", "", "text/html"),
        (FRENCH, "cp1252", '<meta charset="iso-8859-1">', "text/html"),
        (FRENCH, "cp1252", '<meta charset="koi8-r">', 'text/html; charset="Windows-1252"'),
        (CHINESE, "gbk", '<meta charset="gb2312">', "text/html; charset=nonsense"),
        (CHINESE * 5, "gbk", "", "text/html"),
        (CHINESE + "€", "gb18030", "", "text/html; charset=gb2312"),
        ("これは水車です①", "cp932", '<meta charset="Shift_JIS">', "text/html"),
        ("これは水車です", "iso2022_jp", "", "text/html; charset=ISO-2022-JP"),
        ("물레방아 똠", "cp949", "", "text/html; charset=euc-kr"),
    ],
)
def test_a_page_is_decoded_by_what_it_declares(tmp_path, text, encoding, head, content_type):
    body = html(text, head).encode(encoding)
    build(write(tmp_path / "a.warc.gz", response(body, content_type=content_type)), tmp_path / "out")
    assert texts_of(tmp_path / "out") == [text]


def test_a_page_that_is_cut_off_within_a_character_keeps_the_others(tmp_path):
    build(write(tmp_path / "a.html", f"<meta charset=utf-8><p>{FRENCH} é".encode()[:-1]), tmp_path / "out")
    assert texts_of(tmp_path / "out")[0].startswith(FRENCH)


def test_a_damaged_page_loses_only_what_is_damaged(tmp_path):
    write(tmp_path / "in/a.html", "<meta charset=latin1><p>café".encode("cp1252") + b"\x81")
    write(tmp_path / "in/b.xhtml", "<html><head><title/><script src='a.js'/></head><body><p>Tea</p></body></html>")
    build(tmp_path / "in", tmp_path / "out")
    assert texts_of(tmp_path / "out") == ["café\ufffd", "Tea"]
    build(write(tmp_path / "c.html", "<p>水車①".encode("cp932")), tmp_path / "named", encoding="cp932")
    assert texts_of(tmp_path / "named") == ["水車①"]


def test_the_text_may_be_judged_and_not_stored(tmp_path, crawl):
    build(crawl, tmp_path / "out", keep="url", filter="gopher")
    assert column(tmp_path / "out", "url") == ["https://a.example/1", "https://a.example/2", "https://b.example/3"]


@pytest.mark.parametrize("is_zipped", [False, True])
def test_each_html_file_is_one_record(tmp_path, is_zipped):
    source = tmp_path / "site"
    files = {"a.html": html(page(1)).replace("><", ">\r\n<"), "b/c.HTM": html(page(2)), "a_files/look.css": "p {}"}
    for name, content in files.items():
        write(source / name, content)
    if is_zipped:
        source = shutil.make_archive(tmp_path / "zipped", "zip", source)
    build(source, tmp_path / "out", keep="text,path")
    assert texts_of(tmp_path / "out") == [page(1), page(2)]
    assert column(tmp_path / "out", "path") == ["a.html", "b/c.HTM"]
    build(source, tmp_path / "raw", text_unit="file")
    assert column(tmp_path / "raw", "text")[-1] == html(page(2))


def test_a_text_column_is_extracted_only_on_request_and_only_where_it_has_markup(tmp_path, crawl):
    plain = "if a < b:\n    return c > d"
    source = write(tmp_path / "in.jsonl", [{"content": text} for text in (html(page(4)), plain, None)])
    options = {"text_column": "content", "keep": "content"}
    build([source, crawl], tmp_path / "auto", **options)
    assert column(tmp_path / "auto", "content")[:3] == [html(page(4)), plain, None]
    build([source, crawl], tmp_path / "named", extract="resiliparse", **options)
    first, *others = column(tmp_path / "named", "content")[:3]
    assert (lines_of(first), others) == (page(4), [plain, None])


def test_pages_that_would_take_too_long_are_dropped(tmp_path):
    pages = [html(page(1)), "<div>" * 50_000 + "deep", html("word " * 1_100_000)]
    built = build(write(tmp_path / "a.warc.gz", b"".join(map(response, pages))), tmp_path / "out")
    assert funnel_of(built) == {"extract": (3, 1, {"too_deep": 1, "too_large": 1})}


def test_pages_that_planning_did_not_see_stop_the_build(tmp_path):
    with zipfile.ZipFile(tmp_path / "in.zip", "w") as archive:
        archive.writestr("a.txt", "Notes.")
        archive.writestr("b.html", html(page(1)))
    with pytest.raises(ShardmillError, match=r"b\.html holds web pages.*--extract resiliparse"):
        build(tmp_path / "in.zip", tmp_path / "out")
    build(tmp_path / "in.zip", tmp_path / "out", extract="resiliparse")
    assert texts_of(tmp_path / "out") == ["Notes.", page(1)]


def transform(tmp_path, result):
    return f"{write(tmp_path / 't.py', f'f = lambda batch: {result}')}:f"


def test_a_transform_gets_the_main_text_and_the_body(tmp_path, crawl):
    sizes = transform(tmp_path, "{'more': [len(b) - len(t) for b, t in zip(batch['body'], batch['text'])]}")
    built = build(crawl, tmp_path / "out", transform=sizes)
    assert texts_of(tmp_path / "out") == [page(1), page(2), page(3)]
    assert "body" not in rows(tmp_path / "out")[0] and min(column(tmp_path / "out", "more")) > 100
    assert funnel_of(built) == {"extract": EXTRACTED, "transform": (3, 3, {})}


def test_a_job_that_wants_only_bodies_gets_every_response(tmp_path, crawl):
    build(crawl, tmp_path / "kept", keep="url,body")
    build(crawl, tmp_path / "none", extract="none")
    built = build(crawl, tmp_path / "sizes", transform=transform(tmp_path, "{'size': list(map(len, batch['body']))}"))
    bodies = column(tmp_path / "kept", "body")
    assert len(bodies) == 7 and bodies == column(tmp_path / "none", "body") == column(tmp_path / "sizes", "body")
    assert list(funnel_of(built)) == ["transform"]


@pytest.mark.parametrize("dedup", ["none", "exact"])
def test_what_a_transform_removes_is_a_row_of_the_funnel(tmp_path, crawl, dedup):
    only_a = "{k: [v for v, url in zip(batch[k], batch['url']) if '//a.' in url] for k in batch}"
    built = build(crawl, tmp_path / "out", transform=transform(tmp_path, only_a), dedup=dedup)
    assert list(funnel_of(built).items())[:2] == [("extract", EXTRACTED), ("transform", (3, 2, {"removed": 1}))]
    removed = examples(tmp_path / "out")[-1]
    assert (removed["reason"], removed["position"], lines_of(removed["content"])[:500]) == (
        "removed",
        "record 7",
        page(3)[:500],
    )
    assert verify(Location(tmp_path / "out"))


def test_the_second_pass_extracts_only_what_it_stores(tmp_path, monkeypatch):
    monkeypatch.setattr("shardmill.tasks.build.example_sample.EXAMPLES", 3)
    texts = [page(n % 5) + "\nMenu" for n in range(30)] + [f"Too short {n}." for n in range(20)] + [edited(page(1))]
    texts += [page(n) + "\nA { brace is here." for n in range(50, 60)]
    source = write(tmp_path / "a.warc.gz", b"".join(response(html(text)) for text in texts))
    options = {"filter": "c4,fineweb", "thresholds": {"too_few_sentences": 0}}
    with patch.object(main_text, "_by_resiliparse", wraps=main_text._by_resiliparse) as extractor:
        built = build(source, tmp_path / "out", dedup="near", **options)
    stored = examples(tmp_path / "out")
    assert extractor.call_count == len(texts) + 5 + len(stored) == len(texts) + 15
    assert texts_of(tmp_path / "out") == [page(n) for n in range(5)]

    # The funnel and the examples are those of builds that skip nothing.
    alone = build(source, tmp_path / "alone", **options)
    deduplicated = build(tmp_path / "alone", tmp_path / "then", dedup="near")
    assert built.manifest.funnel == alone.manifest.funnel + deduplicated.manifest.funnel
    assert stored[:6] == examples(tmp_path / "alone")
    assert stored[6]["content"] == stored[6]["repeats"]["content"][:600]


def test_conversations_are_no_pages(tmp_path, crawl):
    with pytest.raises(UsageError, match="single text"):
        build(crawl, tmp_path / "out", extract="resiliparse", messages_column="messages")


WITHOUT_THE_EXTRA = """
import sys
sys.modules.update(resiliparse=None)
from tests.support.building import build
print(build(*sys.argv[1:], keep="body").counts.rows)
build(*sys.argv[1:])
"""


def test_only_the_main_text_needs_the_extra(tmp_path, crawl):
    command = [sys.executable, "-c", WITHOUT_THE_EXTRA, crawl, tmp_path / "out"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.stdout == "7\n" and done.stderr.endswith("pip install '.[html]'\n")

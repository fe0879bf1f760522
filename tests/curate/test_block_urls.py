"""--block-urls."""

import gzip
import shutil

import pytest

from shardmill.errors import UsageError
from tests.support.building import build, column, write
from tests.support.crawls import funnel_of

ENTRIES = [
    "bad.example",
    "Shop.Other.example",
    "bücher.example",
    "10.1.2.3",
    "www.mixed.example/Adult/",
    "p.example/a?id=3",
]
BY_HOST = [
    *("https://bad.example", "http://a.b.bad.example/x?y#z", "HTTPS://user:pw@BAD.example.:8080/", "bad.example/page"),
    *("https://shop.other.example/", "https://xn--bcher-kva.example/", "http://BÜCHER.example", "http://10.1.2.3/a"),
]
BY_URL = ["http://mixed.example/adult", "https://www.mixed.example/%41dult/1.html?x", "https://p.example/a?id=3&page=2"]
KEPT = [
    *(
        "https://notbad.example",
        "https://bad.example.org/",
        "https://other.example",
        "https://good.example/bad.example",
    ),
    *("https://bad.example@good.example/", "https://good.example?u=http://bad.example", "http://mixed.example/"),
    *("http://mixed.example/adults", "https://p.example/a?id=34", "", None, "http://[", "not a url"),
]


@pytest.fixture
def source(tmp_path):
    return write(tmp_path / "in.jsonl", [{"text": "1", "url": url} for url in BY_HOST + BY_URL + KEPT])


def as_ut1(folder):
    write(folder / "adult/domains", "\n".join(ENTRIES[:3]))
    write(folder / "adult/urls", "\n".join(ENTRIES[4:]))
    write(folder / "adult/usage", "black\n")
    write(folder / "adult/expressions", "(^|[-.])x+\n")
    write(folder / "games/domains", ENTRIES[3])
    write(folder / "global_usage", "NAME: adult\n")
    write(folder / "README", "These are lists.\n")
    return folder


FORMS = {
    "plain": lambda path: write(path, "\n".join(ENTRIES)),
    "gzipped": lambda path: write(path, gzip.compress("\n".join(ENTRIES).encode())),
    "from Notepad": lambda path: write(path, "\r\n".join(["# hosts", "", *ENTRIES, ""]).encode("utf-16")),
    "typed": lambda path: write(path, "".join(f" https://{entry}  # why\n" for entry in ENTRIES).encode("utf-8-sig")),
    "other styles": lambda path: write(
        path, "\n".join(["! title", f"0.0.0.0 {ENTRIES[0]}", f"||{ENTRIES[1]}^", f"*.{ENTRIES[2]}", *ENTRIES[3:]])
    ),
    "folder": as_ut1,
    "archive": lambda path: shutil.make_archive(path, "gztar", as_ut1(path)),
}


@pytest.mark.parametrize("form", FORMS)
def test_hosts_cover_their_subdomains_and_urls_what_is_below_them(tmp_path, source, form):
    built = build(source, tmp_path / "out", block_urls=FORMS[form](tmp_path / "lists"))
    assert column(tmp_path / "out", "url") == KEPT
    assert funnel_of(built)["block-urls"][2] == {"blocked_host": len(BY_HOST), "blocked_url": len(BY_URL)}


def test_only_a_change_of_the_entries_builds_again(tmp_path, source):
    build(source, tmp_path / "out", block_urls=FORMS["plain"](tmp_path / "a"))
    assert not build(source, tmp_path / "out", block_urls=as_ut1(tmp_path / "b")).is_new
    assert build(source, tmp_path / "out", block_urls=write(tmp_path / "a", "bad.example")).is_new


def test_the_urls_may_be_nested_or_beside_ids(tmp_path, numbers):
    lists = FORMS["plain"](tmp_path / "list")
    source = write(tmp_path / "in.jsonl", [{"text": "1", "meta": {"link": url}} for url in (BY_HOST[0], KEPT[0])])
    with pytest.raises(UsageError, match=r'(?s)no column "url".*--url-column'):
        build(source, tmp_path / "out", numbers, block_urls=lists)
    build(source, tmp_path / "ids", numbers, keep="meta.link")
    for given in (source, tmp_path / "ids"):
        assert (
            build(given, tmp_path / "out", numbers, block_urls=lists, url_column="meta.link", replace=True).counts.rows
            == 1
        )


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a.example\nb.example, c.example\n", "line 2 of .* is no host or URL"),
        ("# none\n", "no host"),
        (b"\xe9", "UTF-8"),
    ],
)
def test_a_list_that_would_block_less_than_it_says_is_refused(tmp_path, source, content, message):
    with pytest.raises(UsageError, match=message):
        build(source, tmp_path / "out", block_urls=write(tmp_path / "list.txt", content))

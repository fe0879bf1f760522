"""--mask-pii."""

import gzip
import json
from collections import Counter

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from shardmill.curate.addresses import mask_addresses, may_have_addresses
from tests.support.building import build, column, rows, write
from tests.support.prose import page

EMAIL, IPV4, IPV6 = "email@example.com", "192.0.2.1", "2001:db8::1"
MASKED = {
    "Write to a.b+c@mill.co.uk.": f"Write to {EMAIL}.",
    "<mailto:O'Neil@Mill.org>, 'x@y.de';z@y.de": f"<mailto:{EMAIL}>, '{EMAIL}';{EMAIL}",
    "请联系josé@müller.de获取": f"请联系{EMAIL}获取",
    "a" * 200 + "@mill.org": EMAIL,
    "From 8.8.8.8:53, (1.1.1.1) and 008.8.4.4.": f"From {IPV4}:53, ({IPV4}) and {IPV4}.",
    "?to=ada%40mill.org&x, to ada@mill.org.Thanks": f"?to={EMAIL}&x, to {EMAIL}.Thanks",
    "conversion 8.8.8.8 > IP9.9.9.9.443: ok": f"conversion {IPV4} > IP{IPV4}.443: ok",
    "root@8.8.8.8\n9.9.9.9": f"root@{IPV4}\n{IPV4}",
    "[2606:4700:4700::1111]:443 or 2a00:1450:4001:81b:0:0:0:200e.": f"[{IPV6}]:443 or {IPV6}.",
}
LEFT = [
    *("y = x@self.weight + q@k.transpose(1, 2)", "Version: 1.2.3.4, Chrome/120.0.0.0, 1.000.000.000 euros"),
    *(
        "10.0.0.1 127.0.0.1 192.168.1.1 172.16.0.9 0.0.0.0 255.255.255.0 224.0.0.1 ::1 fe80::1",
        f"{EMAIL} {IPV4} {IPV6}",
    ),
    *("1.2.3 1.2.3.4.5 999.1.1.1 v1.2.3.4 version 1.2.3.4", "at 2024:10:11:12 x[2000::2] 12:30:45"),
    *("@miller logo@2x.png react@18.2.0 a @ b.c user@localhost", "a." * 100_000 + "@", "@" * 100_000),
]


@pytest.mark.parametrize("text", [*MASKED, *LEFT], ids=lambda text: ascii(text[:20]))
def test_addresses_are_replaced_and_nothing_else_is(text):
    expected = MASKED.get(text, text)
    counts = Counter()
    assert mask_addresses(text, counts) == expected
    assert counts.total() == (text in MASKED) * sum(map(expected.count, (EMAIL, IPV4, IPV6)))
    assert may_have_addresses(pa.array([text]))[0] or text in LEFT
    assert json.loads(mask_addresses(json.dumps(f"\\\n{text}"), counts)) == f"\\\n{expected}"


@pytest.mark.parametrize("shard_size", [100, 10**6])
def test_texts_and_their_tokens_are_masked_and_counted(tmp_path, gpt2, shard_size):
    source = write(tmp_path / "in.jsonl", [*MASKED, "Plain."])
    built = build(source, tmp_path / "out", gpt2, mask_pii=True, keep="text", shard_size=shard_size)
    build(write(tmp_path / "clean.jsonl", [*MASKED.values(), "Plain."]), tmp_path / "clean", gpt2, keep="text")
    assert rows(tmp_path / "out") == rows(tmp_path / "clean")
    assert "e-mail addresses replaced: 8" in built.summary and "IP addresses replaced: 9" in built.summary


@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
@pytest.mark.parametrize("as_text", [False, True])
def test_conversations_are_masked_wherever_they_are_stored(tmp_path, suffix, as_text):
    def record(address):
        turns = [{"role": "user", "content": f"Mail:\n{address}"}, {"role": "assistant", "content": address}]
        return {"messages": json.dumps(turns) if as_text else turns, "system": address}

    source = tmp_path / f"in.{suffix}"
    for name, address in (("clean", EMAIL), ("out", "ada@mill.org")):
        if suffix == "parquet":
            pq.write_table(pa.Table.from_pylist([record(address)]), source)
        else:
            write(source, [record(address)])
        build(source, tmp_path / name, mask_pii=True, messages_column="messages")
    assert rows(tmp_path / "out") == rows(tmp_path / "clean")


def test_no_address_is_left_in_the_examples_or_the_rejects(tmp_path):
    source = write(tmp_path / "in.jsonl", b'{"text": "ada@mill.org"}\n' * 2 + b'{"text": "ada@mill.org\n')
    build(source, tmp_path / "out", mask_pii=True, dedup="exact", max_rejected=1)
    assert column(tmp_path / "out", "text") == [EMAIL]
    stored = [path.read_bytes() for path in (tmp_path / "out").rglob("*.jsonl")]
    stored += [gzip.decompress(path.read_bytes()) for path in (tmp_path / "out").glob("curation/*.jsonl.gz")]
    assert len(stored) == 3 and all(EMAIL.encode() in content and b"ada@" not in content for content in stored)


def test_of_two_near_duplicates_the_one_stays_that_is_first_as_they_are_stored(tmp_path):
    """Once masked, each two are the same text, and so belong to one split."""
    texts = [f"{page(n)} Write to {name}@mill.org." for name in ("ada", "bo") for n in range(20)]
    source = write(tmp_path / "in.jsonl", [{"text": text, "n": n} for n, text in enumerate(texts)])
    build(source, tmp_path / "out", mask_pii=True, dedup="near", validation_fraction=0.5)
    assert sorted(n for split in ("train", "validation") for n in column(tmp_path / "out", "n", split=split)) == [
        *range(20)
    ]

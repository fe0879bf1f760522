import pytest

TEXT = "one\u2028still\x0cone\u0085\ntwo\n\n \nthree\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_each_unit_whatever_the_line_ends(read, encoding, newline):
    data = TEXT.replace("\n", newline).encode(encoding)
    assert read("a.txt", data, shard_size=5).texts == TEXT.split("\n")[:-1]
    assert read("a.txt", data, text_unit="paragraph").texts == ["one\u2028still\x0cone\u0085\ntwo", "three"]
    assert read("a.txt", data, text_unit="file").texts == [TEXT]


def test_prose_that_starts_with_a_bracket_is_text(read):
    assert read("a.txt", "[Illustration]\n{sic}\n").texts == ["[Illustration]", "{sic}"]


def test_an_oversized_or_undecodable_paragraph_is_rejected_alone(read):
    found = read("a.txt", b"a\n\n" + b"long\n" * 50 + b"\nb\xff\n\nc", text_unit="paragraph", max_record_size=100)
    assert found.texts == ["a", "c"]
    assert [reject.position for reject in found.rejects] == ["line 3", "line 54"]

import random
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download

from shardmill.errors import ShardmillError, UsageError
from shardmill.records.tokens import Tokens
from shardmill.tokenizer.fast.bpe import Gigatoken
from tests.support import tokenizers
from tests.support.building import ROOT, build, column, write

_WORDS = [
    *[
        "the",
        "mill",
        "in",
        "Привет",
        "你好",
        "é",
        "é",
        "😀",
        "don't",
        "12345",
        "<|endoftext|>",
        "<s>",
        "</s>",
        "[SEP]",
        "▁",
    ],
    " ",
    "  ",
    "\n",
    "\t",
]
_random = random.Random(0)
TEXTS = ["the long one " * 400, *("a" + "".join(_random.choices(_WORDS, k=_random.randrange(30))) for _ in range(200))]
TEXTS += [" leading", "<|endoftext|>", "trailing \n"]

KINDS = {
    # name: the end token that is appended
    "openai-community/gpt2": [50256],
    "FacebookAI/roberta-base": [],
    "llama-style": [2],
    "HuggingFaceTB/SmolLM2-135M": [0],
    "sentence-transformers/all-MiniLM-L6-v2": [],
    "google-t5/t5-small": [],
    "FacebookAI/xlm-roberta-base": [],
}


@pytest.mark.parametrize(
    ("name", "parse_special"), [*((name, False) for name in KINDS), *((name, True) for name in list(KINDS)[:-1])]
)
def test_ids_are_those_of_tokenizers(tmp_path, name, parse_special):
    end, tokenizer = KINDS[name], tokenizers.llama_style(tmp_path) if name == "llama-style" else name
    source = write(tmp_path / "in.jsonl", TEXTS)
    built = build(source, tmp_path / "out", tokenizer, parse_special_tokens=parse_special, worker_memory="2GiB")
    oracle = tokenizers.Oracle(tokenizer)
    assert column(tmp_path / "out") == [oracle.ids(text, parse_special) + end for text in TEXTS]
    assert built.warnings == []
    assert any(note.startswith("Slow path") for note in built.notes) == (
        (parse_special and "t5" in name) or (name in list(KINDS)[4:] and not find_spec("tokie"))
    )


@pytest.mark.parametrize("name", ["openai-community/gpt2", "llama-style"])
def test_thousands_of_short_texts_get_the_same_ids(tmp_path, name):
    tokenizer, texts = tokenizers.llama_style(tmp_path) if name == "llama-style" else name, TEXTS[1:] * 10
    built = build(write(tmp_path / "in.jsonl", texts), tmp_path / "out", tokenizer)
    oracle = tokenizers.Oracle(tokenizer)
    assert column(tmp_path / "out") == [oracle.ids(text) + KINDS[name] for text in texts]
    assert not any(line.startswith("Slow path") for line in built.notes + built.warnings)


def test_ids_above_65535_and_the_manifests_special_ids(tmp_path):
    numbers = tokenizers.numbers(tmp_path, 70_000)
    info = build(write(tmp_path / "in.jsonl", ["65535 65536 69999"]), tmp_path / "out", numbers).manifest.tokenizer
    assert column(tmp_path / "out") == [[65535, 65536, 69999, 0]]
    assert (info.vocab_size, info.bos_id, info.eos_id, info.pad_id) == (70_001, None, 0, 0)


def test_the_tokenizer_is_stored_with_the_dataset(tmp_path, gpt2):
    info = build(write(tmp_path / "in.jsonl", ["a"]), tmp_path / "out", gpt2).manifest.tokenizer
    stored = tmp_path / "out/tokenizers" / info.hash / "tokenizer.json"
    assert stored.read_bytes() == Path(gpt2, "tokenizer.json").read_bytes()


def test_an_unknown_end_token_stops_the_build(tmp_path, numbers):
    source, bare = write(tmp_path / "in.jsonl", ["1 2"]), shutil.copy(Path(numbers, "tokenizer.json"), tmp_path)
    with pytest.raises(UsageError, match="--eos"):
        build(source, tmp_path / "out", bare)
    with pytest.raises(UsageError, match="not one token"):
        build(source, tmp_path / "out", bare, eos="<nope>")
    for eos, ids in (("none", [1, 2]), ("9", [1, 2, 9])):
        build(source, tmp_path / "out", bare, eos=eos)
        assert column(tmp_path / "out") == [ids]


def test_truncation_keeps_the_closing_token(tmp_path):
    name, source = "sentence-transformers/all-MiniLM-L6-v2", write(tmp_path / "in.jsonl", ["a b c d e", "a b"])
    assert build(source, tmp_path / "out", name, max_length=4).counts.truncated == 1
    assert column(tmp_path / "out") == [tokenizers.Oracle(name).ids("a b")] * 2


def test_blank_texts_are_skipped_and_counted(tmp_path, gpt2):
    source = write(tmp_path / "in.jsonl", ["a", "", " \n\u00a0", {"text": None}])
    assert build(source, tmp_path / "out", gpt2).counts.skipped == 3
    assert build(source, tmp_path / "out", gpt2, keep_blank=True).counts.skipped == 2


def test_a_shard_is_redone_when_gigatoken_differs(tmp_path, gpt2, monkeypatch):
    real = Gigatoken.encode

    def wrong(self, texts, *wrapping):
        tokens = real(self, texts, *wrapping)
        return Tokens(tokens.ids + ("long one" in texts[0].as_py()), tokens.edges)

    monkeypatch.setattr(Gigatoken, "encode", wrong)
    (warning,) = build(write(tmp_path / "in.jsonl", TEXTS), tmp_path / "out", gpt2).warnings
    assert "was redone with tokenizers" in warning
    oracle = tokenizers.Oracle(gpt2)
    assert column(tmp_path / "out") == [[*oracle.ids(text), 50256] for text in TEXTS]
    assert len(list((tmp_path / "out/data/train").iterdir())) == 1


COUNT_LOADS = """
import sys
from shardmill.tokenizer.fast.bpe import Gigatoken
from tests.support.building import build
real = Gigatoken.reload
Gigatoken.reload = lambda self: (print("loaded"), real(self))
build(*sys.argv[1:], worker_memory="410MiB")
"""


def test_the_word_cache_is_dropped_when_it_outgrows_its_share(tmp_path, gpt2):
    letters = bytes(97 + n % 26 if n % 10 else 32 for n in range(256))
    source = write(tmp_path / "in.jsonl", [_random.randbytes(10_000).translate(letters).decode() for _ in range(2500)])
    # In a new process, since in this one the cache could grow into memory that other tests have freed.
    printed = subprocess.check_output([sys.executable, "-c", COUNT_LOADS, source, tmp_path / "out", gpt2], cwd=ROOT)
    assert printed.count(b"loaded") > 2  # the plan's and the worker's first loads are two


def test_a_document_that_cannot_fit_names_the_memory_needed(tmp_path, gpt2):
    with pytest.raises(ShardmillError, match=r"19\.1 MiB at line 2.*--worker-memory"):
        build(write(tmp_path / "in.jsonl", ["a", "word " * 4_000_000]), tmp_path / "out", gpt2, worker_memory="420MiB")


def test_a_long_word_needs_more_memory_than_as_much_prose(tmp_path):
    source = write(tmp_path / "in.jsonl", ["x" * 5_000_000])
    with pytest.raises(ShardmillError, match=r"4\.8 MiB at line 1.*--worker-memory"):
        build(source, tmp_path / "out", "google-t5/t5-small", worker_memory="600MiB")


@pytest.mark.parametrize("given", ["file", "folder"])
@pytest.mark.parametrize("kind", ["SentencePiece", "tiktoken"])
def test_a_tokenizer_in_another_form_gets_the_way_to_convert_it(tmp_path, kind, given):
    spiece = Path(hf_hub_download("google-t5/t5-small", "spiece.model")).read_bytes()
    file = write(tmp_path / "t/tokenizer.model", spiece if kind == "SentencePiece" else "IQ== 0\nIg== 1\nIw== 2\n")
    with pytest.raises(UsageError, match=f"is a {kind} .*To convert"):
        build(write(tmp_path / "in.jsonl", ["a"]), tmp_path / "out", file if given == "file" else file.parent)


HARD = [*"aaeethn  AB..--==01 \n\r\t'", *"\u0301\u0323\u200d\ufe0f\u00a0\u3000▁éﬁ²½٣Ⅷ𝟘İΣß你がｶﾞ한क्िำ👩🇺🇳…™\u0378\u00ad"]
HARD += [*"\x00\x04\x1d\x7f\x85\u200b\ufeff\U00040000", "##", "." * 30, "a" * 99, "ᄀ", "ᅡ"]


@pytest.mark.parametrize("name", list(KINDS)[3:])
def test_odd_mixtures_get_the_ids_of_tokenizers_on_the_fast_path(tmp_path, name):
    if name in list(KINDS)[4:]:
        pytest.importorskip("tokie")
    chance = random.Random(name)
    texts = ["".join(chance.choices(HARD, k=chance.randint(1, 7))) for _ in range(5000)]
    built = build(write(tmp_path / "in.jsonl", texts), tmp_path / "out", name, keep_blank=True, worker_memory="2GiB")
    oracle = tokenizers.Oracle(name)
    assert column(tmp_path / "out") == [oracle.ids(text) + KINDS[name] for text in texts]
    assert not any(line.startswith("Slow path") for line in built.notes + built.warnings)


def test_a_kind_that_no_fast_engine_knows_says_so(tmp_path, numbers):
    built = build(write(tmp_path / "in.jsonl", ["1 2"]), tmp_path / "out", numbers)
    assert any(note.startswith("Slow path") for note in built.notes)

from shardmill.tokenizer.encoder import Encoder
from tests.support.building import build, column, counting, number_ids, rejects, write


def test_tiny_files_are_tokenized_together_and_a_reject_names_its_own(tmp_path, numbers, monkeypatch):
    texts, sizes, real = counting([2] * 7 + [9] + [2] * 2), [], Encoder.encode
    monkeypatch.setattr(Encoder, "encode", lambda self, batch: (sizes.append(len(batch)), real(self, batch))[1])
    for number, text in enumerate(texts):
        write(tmp_path / f"in/{number}.jsonl", [text])
    build(tmp_path / "in", output := tmp_path / "out", numbers, pack=3, pack_overflow="reject", max_rejected=1)
    assert max(sizes) == 10
    assert sorted(column(output)) == number_ids(texts[:7] + texts[8:])
    assert [reject.file for reject in rejects(output)] == [str(tmp_path / "in/7.jsonl")]

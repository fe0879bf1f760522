"""Each layout beside transformers and TRL, and in a real small model."""

import datasets
import pytest
import torch
import transformers
import trl

from shardmill import Dataset
from shardmill.errors import UsageError
from shardmill.torch import StreamDataset
from tests.support.building import build, rows, write
from tests.support.chats import SMOL, chat
from tests.trainers.hugging_face_run import make, small_model

pytestmark = pytest.mark.filterwarnings("ignore")
BERT, T5 = "google-bert/bert-base-uncased", "google-t5/t5-small"
WORDS = "The miller grinds rye and wheat by the river, and the wheel turns all night long.".split()  # noqa: SIM905
PAIRS = [(" ".join(WORDS[:a]), " ".join(WORDS[-b:])) for a in (1, 4, 5, 15) for b in (1, 4, 5, 15)]


@pytest.fixture
def built(tmp_path):
    def built(tokenizer, records=None, **options):
        records = records or [{"text": a, "other": b, "labels": n % 2} for n, (a, b) in enumerate(PAIRS)]
        build(write(tmp_path / "in.jsonl", records), tmp_path / "out", tokenizer, replace=True, **options)
        return str(tmp_path / "out")

    return built


def batch_of(url, size):
    return next(iter(StreamDataset(url, size, shuffle=False)))


@pytest.mark.parametrize("name", [BERT, "FacebookAI/roberta-base", T5])
def test_pairs_and_windows_equal_transformers(built, name):
    tokenizer, (first, second) = transformers.AutoTokenizer.from_pretrained(name), map(list, zip(*PAIRS, strict=True))
    windows = {"return_overflowing_tokens": True, "stride": 2}
    for ours, texts, theirs in (
        ({"pair_column": "other", "max_length": 11}, (first, second), {"truncation": True}),
        ({"pair_column": "other", "max_length": 12}, (first, second), {"truncation": True}),
        (
            {"pair_column": "other", "max_length": 30, "stride": 2},
            (first, second),
            {"truncation": "only_second"} | windows,
        ),
        ({"max_length": 7, "stride": 2}, (first,), {"truncation": True} | windows),
    ):
        expected = tokenizer(*texts, max_length=ours["max_length"], return_token_type_ids=True, **theirs)
        found = rows(built(name, **ours))
        for key in ["input_ids"] if name == T5 else found[0]:  # T5 has no use for type ids
            assert [row[key] for row in found] == expected[key]


def test_bert_takes_pairs_as_they_come(built, tmp_path):
    url, tokenizer = built(BERT, pair_column="other", keep=["labels"]), transformers.AutoTokenizer.from_pretrained(BERT)
    model = small_model("bert", transformers.AutoModelForSequenceClassification, vocab_size=30522).eval()
    theirs = tokenizer(PAIRS, padding=True, return_tensors="pt")
    expected = pytest.approx(model(**theirs, labels=torch.arange(len(PAIRS)) % 2).loss.item(), rel=1e-5)
    assert model(**batch_of(url, len(PAIRS))).loss.item() == expected
    for collator in (None, transformers.DataCollatorWithPadding(tokenizer)):
        assert make("Trainer", tmp_path, model, data_collator=collator).evaluate(Dataset(url))["eval_loss"] == expected


def test_t5_takes_targets_as_they_come(built, tmp_path):
    url = built(T5, target_column="other", max_length=9, max_target_length=6)
    tokenizer = transformers.AutoTokenizer.from_pretrained(T5)
    features = [
        dict(tokenizer(a, max_length=9, truncation=True))
        | {"labels": tokenizer(text_target=b, max_length=6, truncation=True)["input_ids"]}
        for a, b in PAIRS
    ]
    collator, batch = transformers.DataCollatorForSeq2Seq(tokenizer), batch_of(url, len(PAIRS))
    assert {name: values.tolist() for name, values in batch.items()} == {
        name: values.tolist() for name, values in collator(features).items()
    }
    sizes = {"d_model": 16, "d_ff": 16, "d_kv": 4, "num_layers": 1, "num_heads": 2, "decoder_start_token_id": 0}
    model = transformers.T5ForConditionalGeneration(transformers.T5Config(**sizes)).eval()
    expected = pytest.approx(model(**batch).loss.item(), rel=1e-5)
    for given in (None, collator):
        assert make("Trainer", tmp_path, model, data_collator=given).evaluate(Dataset(url))["eval_loss"] == expected
    assert make("Trainer", tmp_path, model, {"max_steps": 2}, train_dataset=url).train().global_step == 2
    with pytest.raises(UsageError, match="predicts its own input"):
        make("Trainer", tmp_path, train_dataset=url)


@pytest.mark.parametrize("is_chat", [False, True])
def test_preferences_equal_trls_and_give_its_dpo_loss(built, tmp_path, is_chat):
    records = [{"prompt": a, "chosen": f" {b}", "rejected": f" not {a}"} for a, b in PAIRS[::3]]
    if is_chat:
        sides = ("chosen", "rejected")
        records = [{"prompt": chat(r["prompt"])} | {s: chat("", r[s].strip())[1:] for s in sides} for r in records]
    url = built(SMOL, records, prompt_column="prompt", chosen_column="chosen", rejected_column="rejected")
    model, reference = (small_model(vocab_size=49152, initializer_range=spread).eval() for spread in (0.2, 0.1))
    arguments = trl.DPOConfig(tmp_path, use_cpu=True, bf16=False, report_to="none", gradient_checkpointing=False)
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
    trainer = trl.DPOTrainer(
        model, reference, arguments, train_dataset=datasets.Dataset.from_list(records), processing_class=tokenizer
    )
    theirs = []
    for row, their in zip(rows(url), trainer.train_dataset, strict=True):
        for side in ("chosen", "rejected"):
            assert row[f"{side}_input_ids"] == their["prompt_ids"] + their[f"{side}_ids"]
            their[f"{side}_ids"] = their[f"{side}_ids"][: -1 if is_chat else None]  # TRL trains the last line end too
            mask = [False] * len(their["prompt_ids"]) + [True] * len(their[f"{side}_ids"])
            assert row[f"{side}_loss_mask"] == mask + [False] * is_chat
        theirs.append(their)

    def log_probability(of, side):
        ids = batch[f"{side}_input_ids"]
        logits = of(input_ids=ids, attention_mask=batch[f"{side}_attention_mask"]).logits[:, :-1]
        each = logits.log_softmax(-1).gather(-1, ids[:, 1:, None])[..., 0]
        return (each * batch[f"{side}_loss_mask"][:, 1:]).sum(1)

    batch = batch_of(url, len(records))
    chosen, rejected = (log_probability(model, s) - log_probability(reference, s) for s in ("chosen", "rejected"))
    loss = -torch.nn.functional.logsigmoid(arguments.beta * (chosen - rejected)).mean()
    assert loss.item() == pytest.approx(trainer.compute_loss(model, trainer.data_collator(theirs)).item(), rel=1e-3)
    with pytest.raises(UsageError, match="preference data"):
        make("Trainer", tmp_path, train_dataset=url)

"""For each kind of model, shardmill's trainers have the losses that the stock ones have on the same records."""

import json
import random

import datasets
import pytest
import torch
import transformers

from shardmill import Dataset
from shardmill.errors import UsageError
from shardmill.torch import StreamDataset
from tests.support.building import build, write
from tests.support.chats import SMOL, chat
from tests.support.launch import torchrun
from tests.trainers.hugging_face_run import make, small_model

pytestmark = pytest.mark.filterwarnings("ignore")
IN_ORDER = {
    "train_sampling_strategy": "sequential",
    "max_steps": 3,
    "gradient_accumulation_steps": 2,
    "logging_steps": 1,
    "learning_rate": 0.01,
    "per_device_eval_batch_size": 12,
}
NO_DROPOUT = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}


def losses(trainer):
    """Return the loss of each training step, and then that of an evaluation."""
    trainer.train()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry] + [trainer.evaluate()["eval_loss"]]


def ids(rng):
    return [rng.randrange(1, 99) for _ in range(rng.randint(3, 9))]


def masked_prompt(rng):
    tokens = ids(rng)
    return {"input_ids": tokens, "labels": [-100, -100, *tokens[2:]]}


def tags(rng, name="labels"):
    tokens = ids(rng)
    return {"input_ids": tokens, name: [rng.randrange(2) for _ in tokens]}


def t5():
    torch.manual_seed(0)
    sizes = {"d_model": 16, "d_ff": 16, "d_kv": 4, "num_layers": 1, "num_heads": 2, "vocab_size": 100}
    return transformers.T5ForConditionalGeneration(
        transformers.T5Config(**sizes, decoder_start_token_id=0, dropout_rate=0)
    )


def bert(head, **options):
    return lambda: small_model("bert", getattr(transformers, f"AutoModelFor{head}"), **NO_DROPOUT, **options)


def experts():
    return small_model("mixtral", num_local_experts=2, output_router_logits=True)


KINDS = {
    "causal": (small_model, masked_prompt, "ForSeq2Seq"),
    "experts": (experts, masked_prompt, "ForSeq2Seq"),
    "seq2seq": (t5, lambda rng: {"input_ids": ids(rng), "labels": ids(rng)}, "ForSeq2Seq"),
    "tags": (bert("TokenClassification"), tags, "ForTokenClassification"),
    "classes": (bert("SequenceClassification"), lambda rng: {"input_ids": ids(rng), "label": rng.randrange(2)}, ""),
    "scores": (
        bert("SequenceClassification", num_labels=1),
        lambda rng: {"input_ids": ids(rng), "labels": rng.random()},
        "",
    ),
    "several classes": (
        bert("SequenceClassification"),
        lambda rng: {"input_ids": ids(rng), "labels": [float(rng.randrange(2)), 1.0]},
        "",
    ),
    "answers": (
        bert("QuestionAnswering"),
        lambda rng: {"input_ids": ids(rng), "start_positions": 1, "end_positions": rng.randint(1, 2)},
        "",
    ),
}


def both_forms(folder, records):
    table = datasets.Dataset.from_list(records)
    table.to_parquet(folder / "in.parquet")
    return table, Dataset.from_parquet(folder / "in.parquet")


def collator(name, numbers):
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(numbers, pad_token="<end>")
    return getattr(transformers, f"DataCollator{name or 'WithPadding'}")(tokenizer)


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_model(tmp_path, numbers, kind):
    make_model, make_record, collator_name = KINDS[kind]
    rng = random.Random(0)
    table, dataset = both_forms(tmp_path, [make_record(rng) for _ in range(12)])
    padding = collator(collator_name, numbers)

    def run(trainer, data, given):
        options = {"train_dataset": data, "eval_dataset": data, "data_collator": given}
        return losses(make(trainer, tmp_path, make_model(), IN_ORDER, **options))

    expected = pytest.approx(run("stock", table, padding), rel=1e-3)
    assert run("Trainer", dataset, None) == expected
    assert run("Trainer", dataset, padding) == expected


@pytest.mark.parametrize(
    ("mask", "arguments"),
    [
        ("labels", {}),
        ("assistant_masks", {}),
        ("completion_mask", {"completion_only_loss": True}),
        ("labels", {"max_length": 5, "pad_to_multiple_of": 8}),
    ],
)
def test_sft_on_tokens_that_trl_would_take(tmp_path, numbers, mask, arguments):
    rng = random.Random(0)
    records = [masked_prompt(rng) for _ in range(12)]
    if mask != "labels":
        records = [{"input_ids": row["input_ids"], mask: [int(n > 0) for n in row["labels"]]} for row in records]
    table, dataset = both_forms(tmp_path, records)

    def run(kind, data):
        options = {"train_dataset": data, "eval_dataset": data, "tokenizer": numbers}
        trainer = make(kind, tmp_path, small_model(vocab_size=100), IN_ORDER | arguments, **options)
        return losses(trainer), [len(batch[0]) for batch in trainer.seen]

    expected, widths = run("stock SFTTrainer", table)
    assert run("SFTTrainer", dataset) == (pytest.approx(expected, rel=1e-3), widths)


def test_chosen_columns_and_a_decode_function_leave_the_loss_as_it_is(tmp_path):
    rng = random.Random(0)
    records = [{"input_ids": ids(rng)} for _ in range(12)]
    _, dataset = both_forms(tmp_path, [row | {"completion_mask": [0, *row["input_ids"][1:]]} for row in records])

    def run(seq_len, **options):
        data = StreamDataset(dataset, 2, seq_len, **options)
        arguments = IN_ORDER | {"per_device_eval_batch_size": 2}
        return losses(make("Trainer", tmp_path, None, arguments, train_dataset=data, eval_dataset=data))

    for seq_len in (None, 6):
        expected = pytest.approx(run(seq_len), rel=1e-4)
        assert run(seq_len, columns=["input_ids"]) == expected
        assert run(seq_len, columns=["input_ids", "labels", "attention_mask", "position_ids"]) == expected
        assert run(seq_len, decode=lambda batch: batch) == expected


def test_stored_positions_divide_a_row_as_its_lengths_do(tmp_path):
    def run(**division):
        _, dataset = both_forms(tmp_path, [{"input_ids": [n, 2, 3, 4, 5], **division} for n in range(1, 13)])
        return losses(make("Trainer", tmp_path, None, IN_ORDER, train_dataset=dataset, eval_dataset=dataset))

    assert run(position_ids=[0, 1, 0, 1, 2]) == pytest.approx(run(seq_lengths=[2, 3]), rel=1e-4)


def preferences(folder, is_chat):
    rng = random.Random(0)

    def words():
        return " ".join(rng.choices(["rye", "wheat", "mill", "wheel", "turns"], k=rng.randint(1, 6)))

    records = [{"prompt": words(), "chosen": f" {words()}", "rejected": f" not {words()}"} for _ in range(13)]
    if is_chat:
        sides = ("chosen", "rejected")
        records = [{"prompt": chat(r["prompt"])} | {s: chat("", r[s].strip())[1:] for s in sides} for r in records]
    columns = {"prompt_column": "prompt", "chosen_column": "chosen", "rejected_column": "rejected"}
    build(write(folder / "in.jsonl", records), folder / "set", SMOL, **columns)
    return datasets.Dataset.from_list(records), Dataset(folder / "set")


def dpo(kind, folder, data, arguments):
    model, reference = (small_model(vocab_size=49152, initializer_range=spread) for spread in (0.2, 0.1))
    options = {"train_dataset": data, "eval_dataset": data, "tokenizer": SMOL, "ref_model": reference}
    return make(kind, folder, model, {"gradient_checkpointing": False} | arguments, **options)


@pytest.mark.parametrize(("is_chat", "loss_type"), [(False, "sigmoid"), (True, "sigmoid"), (True, "ipo")])
def test_dpo(tmp_path, is_chat, loss_type):
    table, dataset = preferences(tmp_path, is_chat)
    arguments = IN_ORDER | {"loss_type": [loss_type], "per_device_eval_batch_size": 13}
    expected = losses(dpo("stock DPOTrainer", tmp_path, table, arguments))
    assert losses(dpo("DPOTrainer", tmp_path, dataset, arguments)) == pytest.approx(expected, rel=1e-3)


def test_dpo_resumes_exactly_and_refuses_what_it_cannot_do(tmp_path, make_dataset):
    _, dataset = preferences(tmp_path, is_chat=False)
    arguments = {"max_steps": 8, "save_strategy": "steps", "save_steps": 5, "logging_steps": 1}
    whole, resumed = (dpo("DPOTrainer", tmp_path / name, dataset, arguments) for name in "ab")
    whole.train()
    resumed.train(str(tmp_path / "a/checkpoint-5"))
    assert resumed.seen == whole.seen[5:]
    assert resumed.evaluate(dataset)["eval_loss"] == pytest.approx(whole.evaluate()["eval_loss"])

    with pytest.raises(UsageError, match="precompute_ref_log_probs"):
        dpo("DPOTrainer", tmp_path, dataset, {"precompute_ref_log_probs": True})
    build(write(tmp_path / "text.jsonl", ["a", "b"]), tmp_path / "text", SMOL)
    with pytest.raises(UsageError, match="has no preferences"):
        dpo("DPOTrainer", tmp_path, str(tmp_path / "text"), {})


ON_TWO_PROCESSES = """
import json, sys, torch
from pathlib import Path
from shardmill import Dataset
from tests.trainers.hugging_face_run import label_sum, make
from tests.trainers.test_as_stock import dpo, experts

folder = Path(sys.argv[1])
trainer = dpo("DPOTrainer", folder, Dataset(folder / "set"), {"per_device_eval_batch_size": 4})
moe = make("Trainer", folder, experts(), {"per_device_eval_batch_size": 5}, compute_metrics=label_sum)
results = [trainer.evaluate()["eval_loss"], moe.evaluate(Dataset.from_parquet(folder / "in.parquet"))["eval_rows"]]
(folder / f"{trainer.args.world_size}-{trainer.args.process_index}.json").write_text(json.dumps(results))
torch.distributed.destroy_process_group()  # A thread of gloo's that is still at work would abort the exit.
"""


def test_a_last_batch_that_two_processes_share_unevenly(tmp_path, monkeypatch, pytestconfig):
    _, dataset = preferences(tmp_path, is_chat=False)
    rng = random.Random(0)
    both_forms(tmp_path, [masked_prompt(rng) for _ in range(12)])
    monkeypatch.setenv("PYTHONPATH", str(pytestconfig.rootpath))
    done = torchrun(2, write(tmp_path / "two.py", ON_TWO_PROCESSES), tmp_path)
    assert done.returncode == 0, done.stderr
    alone = dpo("DPOTrainer", tmp_path, dataset, {}).evaluate()["eval_loss"]
    assert json.loads((tmp_path / "2-0.json").read_text()) == [pytest.approx(alone, rel=1e-4), 12]

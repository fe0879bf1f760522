"""The tokenizer that a dataset stores, and the one that a trainer saves, give that dataset's ids to transformers."""

import json
from unittest.mock import patch

import pytest
import transformers

from shardmill import Dataset, Mix
from shardmill.errors import UsageError
from shardmill.tasks.plan.job_tokenizer import JobTokenizer
from tests.support.building import build, column, write
from tests.support.chats import SMOL, chat
from tests.trainers.hugging_face_run import make, small_model

pytestmark = pytest.mark.filterwarnings("ignore")
TEXTS = ["Steps:\n\n  1. Grind  25 sacks.", "½ of ２ is 1", "Plain words."]
TOOLS = [{"type": "function", "function": {"name": "weigh", "description": "Weigh a sack.", "parameters": {}}}]
# It shows tools, which the tokenizer's own template doesn't, and ends a turn with a token that is no stop token.
TEMPLATE = (
    "{{ tools | tojson if tools }}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<repo_name>{% endfor %}"
    "{{ '<|im_start|>assistant\n' if add_generation_prompt }}"
)
RECORDS = [{"messages": chat(text, text), "tools": TOOLS} for text in TEXTS]


def build_chats(folder, **options):
    source, template = write(folder / "in.jsonl", RECORDS), write(folder / "t.jinja", TEMPLATE)
    return build(source, folder / "set", SMOL, messages_column="messages", chat_template=template, **options)


def as_an_earlier_release():
    to_store = JobTokenizer.to_store
    return patch.object(
        JobTokenizer, "to_store", lambda self, _: to_store(JobTokenizer(self.spec, self.given, self.given), None)
    )


def assert_gives_the_ids(folder, output, stops=("<|im_end|>", "<repo_name>")):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    ids = [tokenizer.apply_chat_template(record["messages"], tools=TOOLS)["input_ids"] for record in RECORDS]
    assert ids == column(output)
    stop_ids = json.loads((folder / "generation_config.json").read_text())["eos_token_id"]
    assert set(tokenizer.convert_tokens_to_ids(stops)) <= set(stop_ids)
    return tokenizer


def stored_folder(output, built):
    return output / "tokenizers" / built.manifest.tokenizer.hash


def test_the_stored_files_have_the_template_also_after_a_merge(tmp_path):
    assert_gives_the_ids(stored_folder(tmp_path / "set", build_chats(tmp_path)), tmp_path / "set")
    build(write(tmp_path / "text.jsonl", TEXTS), tmp_path / "text", SMOL)
    merged = build([tmp_path / "text", tmp_path / "set"], tmp_path / "all", no_tokenize=False, pack=256)
    assert_gives_the_ids(stored_folder(tmp_path / "all", merged), tmp_path / "set")


@pytest.mark.parametrize("name", [SMOL, "openai-community/gpt2", "google-bert/bert-base-uncased", "google-t5/t5-small"])
def test_the_stored_files_of_text_give_its_ids_and_keep_the_tokens_roles(tmp_path, name):
    folder = stored_folder(tmp_path / "set", build(write(tmp_path / "in.jsonl", TEXTS), tmp_path / "set", name))
    stored, original = map(transformers.AutoTokenizer.from_pretrained, (folder, name))
    appended = [stored.eos_token_id] if "google" not in name else []
    assert [stored(text)["input_ids"] + appended for text in TEXTS] == column(tmp_path / "set")
    assert [list(Dataset(tmp_path / "set").tokenizer.encode(text).ids) + appended for text in TEXTS] == column(
        tmp_path / "set"
    )
    assert stored.model_input_names == original.model_input_names
    for role in ("pad_token", "mask_token", "cls_token", "sep_token"):
        assert getattr(stored, role) == getattr(original, role)
    assert build(tmp_path / "in.jsonl", tmp_path / "again", str(folder)).manifest.splits["train"].tokens
    assert column(tmp_path / "again") == column(tmp_path / "set")


@pytest.mark.parametrize("kind", ["Trainer", "Trainer without a tokenizer", "SFTTrainer"])
def test_a_trainer_saves_the_datasets_tokenizer(tmp_path, kind):
    build_chats(tmp_path)
    build(write(tmp_path / "text.jsonl", TEXTS), tmp_path / "text", SMOL)
    options = {"train_dataset": Mix({tmp_path / "text": 1, tmp_path / "set": 1}), "tokenizer": SMOL}
    if kind == "Trainer":
        options["processing_class"] = transformers.AutoTokenizer.from_pretrained(SMOL)
        options["processing_class"].add_special_tokens({"pad_token": "<own_pad>"})
    arguments = {"max_steps": 1, "save_strategy": "steps", "save_steps": 1}
    trainer = make(kind.split()[0], tmp_path / "run", small_model(vocab_size=49153), arguments, **options)
    trainer.train()
    trainer.save_model(str(tmp_path / "model"))
    for folder in (tmp_path / "run/checkpoint-1", tmp_path / "model"):
        saved = assert_gives_the_ids(folder, tmp_path / "set")
        assert (saved.pad_token_id == 49152) == (kind == "Trainer")


def test_a_dataset_of_an_earlier_release_is_left_alone_and_still_ships_its_template(tmp_path):
    with as_an_earlier_release():
        build_chats(tmp_path)
    assert not build_chats(tmp_path).is_new
    trainer = make(
        "SFTTrainer", tmp_path, small_model(vocab_size=49152), train_dataset=tmp_path / "set", tokenizer=SMOL
    )
    trainer.save_model(str(tmp_path / "model"))
    assert_gives_the_ids(tmp_path / "model", tmp_path / "set", stops=["<|im_end|>"])

    replaced = build_chats(tmp_path, replace=True)
    assert (replaced.is_new, replaced.built) == (True, 0)
    assert_gives_the_ids(stored_folder(tmp_path / "set", replaced), tmp_path / "set")


def test_a_tokenizer_that_gives_the_ids_already_keeps_its_class(tmp_path):
    name = "google-bert/bert-base-uncased"
    build(
        write(tmp_path / "in.jsonl", [{"text": text, "labels": 0} for text in TEXTS]),
        tmp_path / "set",
        name,
        keep=["labels"],
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = small_model("bert", transformers.AutoModelForSequenceClassification, vocab_size=30522)
    make("Trainer", tmp_path, model, train_dataset=tmp_path / "set", processing_class=tokenizer).save_model()
    saved = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert (type(saved), saved(TEXTS)["input_ids"]) == (type(tokenizer), column(tmp_path / "set"))


def test_another_template_is_refused_where_it_is_asked_for(tmp_path):
    build_chats(tmp_path)
    options = {"train_dataset": tmp_path / "set", "tokenizer": SMOL}
    make("SFTTrainer", tmp_path, None, {"chat_template_path": str(tmp_path / "t.jinja")}, **options)
    other = str(write(tmp_path / "other.jinja", TEMPLATE + "."))
    with pytest.raises(UsageError, match="built with another template"):
        make("SFTTrainer", tmp_path, None, {"chat_template_path": other}, **options)

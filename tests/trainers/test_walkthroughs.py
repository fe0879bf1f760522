"""The walk-throughs that train a model, and the README's first example, are run as their pages have them."""

import json
import re
import sys
from contextlib import ExitStack

import shardmill
from tests.support import tokenizers
from tests.support.building import ROOT, jsonl, write
from tests.support.hub import REPOSITORY, serving_hub
from tests.support.prose import page
from tests.support.walkthrough import Reader, blocks_of, follow

PAGES = ROOT / "docs/walkthroughs"
MODEL_AND_ARGUMENTS = """
from transformers import GPT2Config, GPT2LMHeadModel, TrainingArguments
model = GPT2LMHeadModel(GPT2Config(vocab_size=2048, n_layer=1, n_embd=8, n_head=1, n_positions=2048))
args = TrainingArguments("run", max_steps=2, per_device_train_batch_size=1)
"""


def test_from_a_crawl_to_a_pretrained_model(tmp_path):
    printed = follow(PAGES / "pretraining.md", tmp_path)["python pretrain.py"]
    before, after = re.search(r"fell from ([\d.]+) to ([\d.]+)\.", printed).groups()
    assert float(after) < float(before) / 2


def test_from_chat_data_to_sft_and_dpo(tmp_path):
    printed = follow(PAGES / "chat.md", tmp_path, may_differ="They are near")["python dpo.py"]
    assert printed.rstrip().endswith("told me.")


def test_the_example_of_the_readme_runs_on_stand_ins(tmp_path, s3):
    """The bucket is on the tests' S3 server, the Hub is a stand-in, and the tokenizer's name is a local folder."""
    blocks = [block for _, block in blocks_of(ROOT / "README.md") if "s3://sets" in block]
    commands, program = (re.sub(r"hf://\S+", REPOSITORY, block.replace("s3://sets", s3)) for block in blocks)
    (tokenizer := tmp_path / "tour/HuggingFaceTB/SmolLM2-135M").mkdir(parents=True)
    tokenizers.abridged("HuggingFaceTB/SmolLM2-135M", tokenizer)
    write(tmp_path / "tour/train.py", MODEL_AND_ARGUMENTS + program)
    with ExitStack() as stack:
        reader, hub = Reader(tmp_path / "tour", stack), stack.enter_context(serving_hub())
        hub.commits.append({"train.jsonl": jsonl(map(page, range(30))), "validation.jsonl": jsonl([page(30)])})
        reader.env |= {"HF_ENDPOINT": hub.options["endpoint"], "HF_TOKEN": "dummy"}
        reader.run(f"{sys.executable} {ROOT}/examples/make_samples.py crawl", [])
        for command in re.findall(r"(?m)^shardmill .*", commands.replace("\\\n", "")):
            reader.run(command, [])
        reader.run("python train.py", [])
    assert len(shardmill.Dataset(f"{s3}/web")) == 291
    assert len(shardmill.Dataset(f"{s3}/stories", "validation")) == 1
    assert json.loads((tmp_path / "tour/run/checkpoint-2/stream_state.json").read_text())["step"] == 2

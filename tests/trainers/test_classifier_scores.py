"""--score with transformers' classifiers, against transformers itself."""

import json

import pytest
import torch
import transformers

from shardmill.errors import ShardmillError
from tests.support.building import build, cli, column, counting, write
from tests.support.prose import page
from tests.trainers.hugging_face_run import small_model

pytestmark = pytest.mark.filterwarnings("ignore")
SENTIMENT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


def test_a_classifier_from_the_hub_scores_as_its_pipeline_does_within_the_memory_that_it_asks_for(tmp_path):
    texts = ["A wonderful mill.", "A dull, broken mill.", page(1, 100), "[SEP]"]
    source = write(tmp_path / "in.jsonl", texts)
    flags = [source, "--no-tokenize", "--score", f"mood={SENTIMENT}:positive", "--output", tmp_path / "out"]
    needed = cli("build", *flags, status=2).stderr.split("--worker-memory ")[-1].split()[0]
    cli("build", *flags, "--worker-memory", needed, "--workers", 1)

    results = transformers.pipeline("text-classification", SENTIMENT)(texts, top_k=None, truncation=True)
    expected = [one["score"] for result in results for one in result if one["label"] == "POSITIVE"]
    assert column(tmp_path / "out", "mood") == pytest.approx(expected, rel=1e-4)


def saved(folder, numbers, head=transformers.AutoModelForSequenceClassification, **options):
    model = small_model("bert", head, max_position_embeddings=16, **options).eval()
    model.save_pretrained(folder)
    transformers.PreTrainedTokenizerFast.from_pretrained(numbers).save_pretrained(folder)
    return model


@pytest.mark.parametrize(
    ("options", "label", "of_logits"),
    [
        ({"num_labels": 1}, "", lambda logits: logits[0]),
        ({"num_labels": 3}, ":LABEL_2", lambda logits: logits.softmax(0)[2]),
        ({"num_labels": 2, "problem_type": "multi_label_classification"}, ":LABEL_1", lambda x: x.sigmoid()[1]),
    ],
)
def test_each_kind_of_head(tmp_path, numbers, options, label, of_logits):
    model = saved(tmp_path / "model", numbers, **options)
    texts = counting([3, 40, 1])
    build(write(tmp_path / "in.jsonl", texts), tmp_path / "out", score=f"s={tmp_path}/model{label}")
    ids = [torch.tensor([list(map(int, text.split()))[:16]]) for text in texts]
    assert column(tmp_path / "out", "s") == pytest.approx([of_logits(model(row).logits[0]).item() for row in ids])


def test_a_model_that_would_give_noise_is_refused(tmp_path, numbers):
    source, folder = write(tmp_path / "in.jsonl", ["1 2"]), tmp_path / "model"

    def refused(message, label=":LABEL_1"):
        with pytest.raises(ShardmillError, match=message):
            build(source, tmp_path / "out", score=f"s={folder}{label}")

    saved(folder, numbers, transformers.AutoModelForMaskedLM)
    refused("no sequence classifier, but BertForMaskedLM")
    config = json.loads((folder / "config.json").read_text())
    write(folder / "config.json", json.dumps(config | {"architectures": ["BertForSequenceClassification"]}))
    refused("lacks the weights")
    saved(folder, numbers)
    refused("It has LABEL_0, LABEL_1", label="")
    for path in folder.glob("tokenizer*"):
        path.unlink()
    refused("tokenizer")

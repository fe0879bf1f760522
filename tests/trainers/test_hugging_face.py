import json
from functools import partial
from itertools import islice

import accelerate
import numpy as np
import pytest
import torch
import transformers

import shardmill
from shardmill.errors import UsageError
from shardmill.torch import StreamDataset
from tests.support.building import build, cli, column, counting, write
from tests.support.launch import torchrun
from tests.test_public import PROMISED, surface
from tests.trainers import hugging_face_run
from tests.trainers.hugging_face_run import label_sum, make, small_model, train

pytestmark = pytest.mark.filterwarnings("ignore")
KINDS = ["Trainer", "SFTTrainer"]
GPT2 = {"kind": "gpt2", "resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}


class NeedsOneRow(transformers.LlamaForCausalLM):
    """As with flash attention, which has no CPU kernel, the documents end only where cu_seq_lens says."""

    def forward(self, input_ids, position_ids=None, labels=None, cu_seq_lens_q=None, **options):
        if cu_seq_lens_q is not None:
            position_ids = torch.cat([torch.arange(length) for length in cu_seq_lens_q.diff()])[None]
        options.pop("seq_idx", None)
        return super().forward(
            input_ids, labels=labels, position_ids=None if cu_seq_lens_q is None else position_ids, **options
        )


def needs_one_row():
    model = small_model()
    model.__class__ = NeedsOneRow
    return model


def ids(batches):
    return [batch["input_ids"].tolist() for batch in batches]


def samples(batches):
    return [sample for batch in batches for sample in batch]


def alone(model, documents, masks=None):
    """The mean loss of the trained tokens, with each document on its own."""
    losses = []
    for number, document in enumerate(documents):
        logits = model.eval()(input_ids=torch.tensor([document])).logits[0, :-1]
        each = torch.nn.functional.cross_entropy(logits, torch.tensor(document[1:]).long(), reduction="none")
        losses += (each[torch.tensor(masks[number][1:])] if masks else each).tolist()
    return pytest.approx(np.mean(losses), rel=1e-4)


@pytest.fixture(scope="module")
def url(make_dataset, tmp_path_factory):
    make_dataset(60, output=(folder := tmp_path_factory.mktemp("trainer") / "set"), keep=["id"])
    return str(folder)


def test_exactly_what_was_promised_is_public():
    module = "shardmill.transformers"
    assert set(surface(module)) == {line for line in PROMISED if line.startswith(f"{module}:")}


@pytest.mark.parametrize("kind", KINDS)
def test_a_resume_gives_the_unbroken_runs_batches_and_model(url, numbers, tmp_path, kind):
    seen, metrics = train(kind, url, numbers, tmp_path)
    assert seen == ids(stream := shardmill.Stream(url, 2, 8, global_batch_size=4, epochs=3))
    assert len(stream) == 3 * 2 * 19
    for step in (8, 38, 40):  # in the first epoch, at the second's end, and in the third
        resumed, same = train(kind, url, numbers, tmp_path / "next", f"{tmp_path}/checkpoint-{step}")
        assert (resumed, same["eval_loss"]) == (seen[2 * step :], pytest.approx(metrics["eval_loss"]))
    with pytest.raises(UsageError, match=r"global batch of 4 samples.*gradient_accumulation_steps"):
        train(kind, url, numbers, tmp_path, True, accumulation=1)


def test_a_resume_reads_no_earlier_batch_and_its_checkpoint_can_be_traced(url, tmp_path):
    def trainer():
        arguments = {"max_steps": 9, "save_strategy": "steps", "save_steps": 7, "data_seed": None}
        return make("Trainer", tmp_path, None, arguments, train_dataset=StreamDataset(url, 2, 8, seed=5))

    trainer().train()
    (resumed := trainer()).train(str(tmp_path / "checkpoint-7"))
    assert resumed.train_dataset.stats()["batches"] == 2
    assert resumed.seen == ids(islice(shardmill.Stream(url, 2, 8, seed=5), 7, 9))
    first = json.loads(cli("trace", url, "--state", tmp_path / "checkpoint-7", "--json").stdout.splitlines()[0])
    assert [token for piece in first["documents"] for token in piece["values"]["input_ids"]] == resumed.seen[0][0]


def test_two_processes_see_each_sample_once_and_one_can_take_over(url, numbers, tmp_path):
    done = torchrun(2, hugging_face_run.__file__, url, numbers, tmp_path)
    assert done.returncode == 0, done.stderr
    ranks = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in (0, 1)]
    expected = ids(shardmill.Stream(url, 8, 8, epochs=3))
    whole = list(shardmill.Stream(url, 1, 8, shuffle=False, drop_last=False, columns=["labels"]))
    assert len(whole) % 12 == 5  # so one process has a short last batch, and the other has none
    for name, first in (("Trainer", 0), ("SFTTrainer", 0), ("resumed", 12)):
        (a, metrics), (b, _) = (rank[name] for rank in ranks)
        assert [samples([*a[n : n + 2], *b[n : n + 2]]) for n in range(0, len(a), 2)] == expected[first:]
        assert metrics["eval_rows"] == len(whole)
        assert metrics["eval_label_sum"] == sum(batch["labels"].clip(min=0).sum() for batch in whole)
    seen, metrics = train("Trainer", url, numbers, tmp_path / "one", f"{tmp_path}/Trainer/checkpoint-12", 4)
    assert samples(seen) == samples(expected[12:])
    assert metrics["eval_loss"] == pytest.approx(ranks[0]["Trainer"][1]["eval_loss"], rel=1e-5)
    refusals = [message for rank in ranks for message in rank["refusals"]]
    assert ["Use shardmill.transformers.Trainer" in message for message in refusals] == [True] * 8


def stock_trainer(source, folder, workers=None, **arguments):
    """With a number of workers, the trainer has a plain DataLoader of the user's in place of Accelerate's."""
    usual = {"per_device_train_batch_size": 1, "max_steps": 26, "save_strategy": "steps", "save_steps": 14}
    trainer = make("stock", folder, None, usual | arguments, train_dataset=source)
    if workers is None:
        trainer.data_collator = lambda batches: batches[0]
    else:
        trainer.get_train_dataloader = lambda: torch.utils.data.DataLoader(source, None, num_workers=workers)
    return trainer


def run_stock(source, folder, resume=None, **options):
    trainer = stock_trainer(source, folder, **options)
    trainer.train(resume and str(folder / f"checkpoint-{resume}"))
    return trainer.seen


def labelled(url, **options):
    """It has six batches in an epoch."""
    return StreamDataset(url, 12, 8, columns=["input_ids", "labels"], **options)


@pytest.mark.parametrize(("epochs", "workers"), [(1, None), (None, None), (5, None), (None, 0)])
def test_the_stock_trainer_on_one_process_gets_every_sample_once(url, tmp_path, epochs, workers):
    expected = ids(islice(shardmill.Stream(url, 12, 8, epochs=None), 26))
    assert run_stock(labelled(url, epochs=epochs), tmp_path, workers=workers) == expected
    assert run_stock(labelled(url, epochs=epochs), tmp_path, resume=14, workers=workers) == expected[14:]


def test_the_stock_trainer_refuses_passes_that_would_overlap(url, tmp_path):
    with pytest.raises(UsageError, match=r"Leave out epochs, and multiply any num_train_epochs by 2"):
        run_stock(labelled(url, epochs=2), tmp_path, max_steps=-1, num_train_epochs=2)
    seen = run_stock(labelled(url), tmp_path, max_steps=-1, num_train_epochs=4)
    assert seen == ids(shardmill.Stream(url, 12, 8, epochs=4))


@pytest.mark.parametrize(("epochs", "workers"), [(1, 0), (2, 1)])
def test_the_stock_trainer_resumes_through_a_plain_loader_once_the_epoch_is_set(url, tmp_path, epochs, workers):
    expected = ids(islice(shardmill.Stream(url, 12, 8, epochs=None), 26))
    assert run_stock(labelled(url, epochs=epochs), tmp_path, workers=workers) == expected
    source = labelled(url, epochs=epochs)
    for epoch in (0, 1):
        source.set_epoch(epoch)
        with pytest.raises(UsageError, match=r"Call the dataset's set_epoch\(2\) before train\(\)"):
            run_stock(source, tmp_path, resume=14, workers=workers)
    source.set_epoch(2)
    assert run_stock(source, tmp_path, resume=14, workers=workers) == expected[14:]


@pytest.mark.parametrize("kind", ["stock", *KINDS])
def test_a_dataset_that_a_callback_reads_is_not_moved_by_the_trainers_epoch(url, numbers, tmp_path, kind):
    fresh, rewound, chosen = [], [], []
    probe = StreamDataset(url, 12, 8, epochs=2)

    class Probing(transformers.TrainerCallback):
        def on_epoch_end(self, args, state, control, **others):
            fresh.append(ids(StreamDataset(url, 12, 8)))
            probe.set_epoch(0)
            rewound.append(ids(torch.utils.data.DataLoader(probe, None)))
            probe.set_epoch(len(chosen))  # This is the number of the trainer's own epoch.
            chosen.append(ids(probe))

    if kind == "stock":
        trainer = stock_trainer(labelled(url), tmp_path, max_steps=18, save_strategy="no")
    else:
        arguments = {"per_device_train_batch_size": 12, "max_steps": 18}
        trainer = make(kind, tmp_path, None, arguments, train_dataset=url, seq_len=8, tokenizer=numbers)
    trainer.add_callback(Probing())
    trainer.train()
    expected = ids(shardmill.Stream(url, 12, 8, epochs=4))
    assert trainer.seen == expected[:18]
    assert fresh == [expected[:6]] * 3
    assert rewound == [expected[:12]] * 3
    assert chosen == [expected[0:12], expected[6:18], expected[12:24]]


def test_the_model_runs_only_on_the_batches(url, tmp_path):
    model, calls = small_model(**GPT2), []
    model.register_forward_pre_hook(lambda *_: calls.append(1))
    make("stock", tmp_path, model, {"max_steps": 2}, train_dataset=labelled(url)).train()
    assert len(calls) == 2


@pytest.mark.parametrize("epochs", [1, None])
def test_the_stock_trainers_stacked_batches_are_refused_unless_the_model_takes_them(url, tmp_path, epochs):
    def run(model):
        source = StreamDataset(url, 2, 8, columns=["input_ids", "labels"], epochs=epochs)
        (trainer := make("stock", tmp_path, model, {"max_steps": 2}, train_dataset=source)).train()
        return samples(trainer.seen)

    assert run(small_model(**GPT2)) == ids(islice(shardmill.Stream(url, 2, 8), 4))
    with pytest.raises(UsageError, match=r"LlamaForCausalLM.*Use shardmill\.transformers\.Trainer"):
        run(small_model())


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("model", [small_model, partial(small_model, **GPT2), needs_one_row])
def test_a_packed_batch_has_the_loss_of_its_documents_alone(tmp_path, numbers, kind, model):
    texts = counting([3, 5, 2, 9, 4, 1, 6, 7, 2, 8, 3, 3])
    source = write(
        tmp_path / "in.jsonl", [{"q": a, "a": f" {b}"} for a, b in zip(texts[::2], texts[1::2], strict=True)]
    )
    options = {"prompt_column": "q", "completion_column": "a"}
    build(source, tmp_path / "rows", numbers, **options)
    rows = build(source, tmp_path / "packed", numbers, pack=24, **options).counts.rows
    expected = alone(model(), column(tmp_path / "rows"), column(tmp_path / "rows", "loss_mask"))
    arguments = {"per_device_train_batch_size": rows, "max_steps": 1}
    arguments |= {"packing": True, "assistant_only_loss": True} if kind == "SFTTrainer" else {}
    trainer = make(kind, tmp_path, model(), arguments, train_dataset=tmp_path / "packed", tokenizer=numbers)
    packed, plain = (shardmill.Dataset(tmp_path / name) for name in ("packed", "rows"))
    assert [trainer.evaluate(dataset)["eval_loss"] for dataset in (packed, plain)] == [expected] * 2
    assert trainer.predict(packed).predictions.shape == (rows, 24, 6000)
    assert (rows, trainer.train().training_loss) == (3, expected)


@pytest.mark.parametrize("kind", KINDS)
def test_a_model_that_ignores_boundaries_is_refused_with_advice_that_works(url, numbers, tmp_path, kind):
    def train_on(dataset, **options):
        options |= {"train_dataset": dataset, "tokenizer": numbers}
        return make(kind, tmp_path, small_model("bloom"), {"max_steps": 1}, **options).train()

    with pytest.raises(UsageError, match="attend to each other") as refusal:
        train_on(url, seq_len=8)
    columns = json.loads(str(refusal.value).partition("columns=")[2].removesuffix(")."))
    assert train_on(StreamDataset(url, 2, 8, columns=columns)).global_step == 1


def test_each_kind_of_source_is_evaluated_whole(make_dataset, url, tmp_path):
    other = make_dataset(21, 5001, output=tmp_path / "other", validation_fraction=0.4)
    mix, (own, theirs) = shardmill.Mix({url: 9, other: 1}), (column(url), column(tmp_path / "other"))
    sources = {"url": str(tmp_path / "other"), "dataset": other, "mix": mix, "stream": StreamDataset(url, 6)}
    trainer = make(
        "Trainer", tmp_path, None, {"max_steps": 3}, train_dataset=mix, eval_dataset=sources, compute_metrics=label_sum
    )
    metrics = trainer.evaluate()
    for name, rows in zip(
        sources, [column(tmp_path / "other", split="validation"), theirs, own + theirs, own], strict=True
    ):
        assert (metrics[f"eval_{name}_rows"], metrics[f"eval_{name}_loss"]) == (len(rows), alone(small_model(), rows))
    trainer.train()
    assert trainer.seen == ids(islice(shardmill.Stream(mix, 2), 3))


def test_a_classifier_and_a_collator(tmp_path, numbers):
    records = [{"text": text, "label": n % 2, "note": "x"} for n, text in enumerate(counting([3, 9, 5, 2, 7]))]
    build(write(tmp_path / "in.jsonl", records), url := tmp_path / "set", numbers, keep=["label", "note"])
    model = small_model("bert", transformers.AutoModelForSequenceClassification)
    predicted = make("Trainer", tmp_path, model, {"per_device_eval_batch_size": 3}).predict(shardmill.Dataset(url))
    each = [model(torch.tensor([row]), labels=torch.tensor([n % 2])).loss.item() for n, row in enumerate(column(url))]
    assert predicted.label_ids.tolist() == [0, 1, 0, 1, 0]
    assert predicted.metrics["test_loss"] == pytest.approx(np.mean(each), rel=1e-4)
    collator = transformers.DataCollatorWithPadding(
        transformers.AutoTokenizer.from_pretrained(numbers, pad_token="<end>")
    )
    loss = make("Trainer", tmp_path, data_collator=collator).evaluate(shardmill.Dataset(url))["eval_loss"]
    assert loss == alone(small_model(), column(url))


def test_a_resume_may_skip_steps_or_change_the_mix(make_dataset, url, tmp_path):
    def run(source, steps, resume=None, seek=None):
        arguments = {"max_steps": steps, "save_strategy": "steps", "save_steps": 3}
        trainer = make("Trainer", tmp_path, None, arguments, train_dataset=source)
        if seek:
            trainer.train_dataset.seek(seek)
        trainer.train(resume and f"{tmp_path}/checkpoint-{resume}")
        return trainer.seen

    plain = ids(shardmill.Stream(url, 2))
    assert run(url, 3) + run(url, 9, 3, seek=10) == plain[:3] + plain[10:16]
    assert run(url, 9, 6, seek=10) == plain[13:16]
    state = json.loads((tmp_path / "checkpoint-3/stream_state.json").read_text())
    mix = shardmill.Mix({url: 1, make_dataset(21, 5001): 1})
    annealing, expected = StreamDataset(mix, 2), shardmill.Stream(mix, 2)
    for stream in (annealing, expected):
        stream.continue_from(state)
    expected = ids(islice(expected, 6))
    assert (run(annealing, 9, 3), run(annealing, 9, 6)) == (expected, expected[3:])


def test_a_checkpoint_without_a_state_needs_a_chosen_step(url, tmp_path):
    def trainer(**more):
        arguments = {"max_steps": 3, "save_strategy": "steps", "save_steps": 1, "data_seed": 7} | more
        return make("Trainer", tmp_path, None, arguments, train_dataset=StreamDataset(url, 2))

    trainer().train()
    (tmp_path / "checkpoint-1/stream_state.json").unlink()
    with pytest.raises(UsageError, match=r"stream_state\.json is missing.*ignore_data_skip"):
        trainer().train(f"{tmp_path}/checkpoint-1")
    (chosen := trainer(ignore_data_skip=True)).train_dataset.seek(5)
    chosen.train(f"{tmp_path}/checkpoint-1")
    assert chosen.seen == ids(shardmill.Stream(url, 2, seed=7))[5:7]


def test_another_tokenizer_and_a_plain_stream_are_refused(url, numbers, tmp_path):
    other, grown = map(transformers.AutoTokenizer.from_pretrained, ("openai-community/gpt2", numbers))
    with pytest.raises(UsageError, match="the trainer has openai-community/gpt2"):
        make("Trainer", tmp_path, train_dataset=url, processing_class=other)
    grown.add_tokens(["<pad>", "<tool>"])
    assert make("Trainer", tmp_path, None, {"max_steps": 1}, train_dataset=url, processing_class=grown).train()[0] == 1
    with pytest.raises(UsageError, match=r"shardmill\.torch\.StreamDataset"):
        make("Trainer", tmp_path, train_dataset=shardmill.Stream(url))


@pytest.mark.parametrize("dispatches", [None, False])
def test_a_prepared_loader_on_one_process_gives_every_sample_but_no_state_that_is_ahead(url, dispatches):
    def prepared(**options):
        config = accelerate.DataLoaderConfiguration(dispatch_batches=dispatches, **options)
        loader = torch.utils.data.DataLoader(source, batch_size=None)
        return accelerate.Accelerator(cpu=True, dataloader_config=config).prepare(loader)

    source = StreamDataset(url, 2, 8)
    loader = prepared()
    assert ids(loader) == ids(shardmill.Stream(url, 2, 8))
    assert source.state_dict()["step"] == len(source)
    next(iter(loader))
    for save in (source.state_dict, lambda: next(iter(prepared(use_stateful_dataloader=True)))):
        with pytest.raises(UsageError, match=r"Leave the loader out of accelerator\.prepare"):
            save()


def test_a_stream_that_was_continued_goes_on_from_there(url, tmp_path):
    old, new, expected = shardmill.Stream(url, 4, 8), StreamDataset(url, 2, 8), shardmill.Stream(url, 2, 8, epochs=None)
    list(islice(old, 5))
    for stream in (new, expected):
        stream.continue_from(old.state_dict())
    (trainer := make("Trainer", tmp_path, None, {"max_steps": 40}, train_dataset=new)).train()
    assert trainer.seen == ids(islice(expected, 40))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": 3}, "batch_size=3, and the trainer's arguments come to 2"),
        ({"batch_size": 2, "global_batch_size": 4}, "global_batch_size=4"),
        ({"batch_size": 2, "epochs": 2}, "epochs=2"),
        ({"batch_size": 2, "seed": 3}, "seed=3"),
        ({"batch_size": 2, "rank": 0, "world_size": 2}, "world_size=2"),
    ],
)
def test_a_stream_that_disagrees_is_refused(url, tmp_path, options, message):
    with pytest.raises(UsageError, match=message):
        make("Trainer", tmp_path, train_dataset=StreamDataset(url, **options))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"packing": True}, "--pack"),
        ({"max_length": 8}, "--max-length 8"),
        ({"completion_only_loss": True}, "no loss mask"),
    ],
)
def test_what_trl_would_have_done_to_the_data_is_not_passed_over(url, numbers, tmp_path, arguments, message):
    with pytest.raises(UsageError, match=message):
        make("SFTTrainer", tmp_path, None, arguments, train_dataset=url, tokenizer=numbers)

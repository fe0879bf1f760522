"""Each of the trainers' arguments that concerns data is followed or refused."""

import dataclasses
import json
from itertools import islice

import pytest
import torch
import transformers
import trl

from shardmill import Dataset, Mix, Stream
from shardmill.errors import UsageError
from shardmill.integrations.trainer.boundaries import choose_batch_format
from shardmill.torch import StreamDataset
from tests.support.building import build, counting, write
from tests.trainers.hugging_face_run import label_sum, make, small_model
from tests.trainers.test_hugging_face import NeedsOneRow, ids

pytestmark = pytest.mark.filterwarnings("ignore")

FOLLOWED = """
    per_device_train_batch_size per_device_eval_batch_size gradient_accumulation_steps num_train_epochs max_steps seed
    data_seed auto_find_batch_size enable_jit_checkpoint ignore_data_skip resume_from_checkpoint remove_unused_columns
    label_names dataloader_drop_last dataloader_num_workers dataloader_multiprocessing_context shuffle_dataset
    average_tokens_across_devices include_for_metrics batch_eval_metrics eval_do_concat_batches eval_accumulation_steps
    prediction_loss_only include_num_input_tokens_seen pad_to_multiple_of
"""
FOLLOWED_OR_REFUSED = """
    train_sampling_strategy length_column_name accelerator_config parallelism_config eval_use_gather_object
    max_length truncation_mode packing assistant_only_loss completion_only_loss dataset_text_field chat_template_path
    eos_token precompute_ref_log_probs precompute_ref_batch_size
"""
# These change only how fast batches come, or how they are padded, or they tune what the build has done in their place.
SAME_LOSSES = """
    dataloader_pin_memory dataloader_persistent_workers dataloader_prefetch_factor dataloader_in_order dataset_num_proc
    dataset_kwargs padding_free pad_token eval_packing packing_strategy
"""
NOT_OF_DATA = """
    output_dir learning_rate lr_scheduler_type lr_scheduler_kwargs warmup_steps optim optim_args weight_decay adam_beta1
    adam_beta2 adam_epsilon optim_target_modules max_grad_norm label_smoothing_factor bf16 fp16 bf16_full_eval
    fp16_full_eval tf32 activation_checkpointing activation_checkpointing_kwargs gradient_checkpointing
    gradient_checkpointing_kwargs torch_compile torch_compile_backend torch_compile_mode use_liger_kernel
    liger_kernel_config use_cache neftune_noise_alpha torch_empty_cache_steps logging_strategy logging_steps
    logging_first_step log_on_each_node logging_nan_inf_filter log_level log_level_replica disable_tqdm report_to
    run_name project trackio_space_id trackio_bucket_id trackio_static_space_id eval_strategy eval_steps eval_delay
    eval_on_start save_only_model save_strategy save_steps save_on_each_node save_total_limit push_to_hub hub_token
    hub_private_repo hub_model_id hub_strategy hub_always_push hub_revision load_best_model_at_end metric_for_best_model
    greater_is_better restore_callback_states_from_checkpoint full_determinism use_cpu ddp_find_unused_parameters
    ddp_bucket_cap_mb ddp_broadcast_buffers ddp_static_graph ddp_backend ddp_timeout fsdp fsdp_config deepspeed debug
    skip_memory_metrics do_train do_eval do_predict local_rank model_init_kwargs trust_remote_code router_aux_loss_coef
    loss_type activation_offloading disable_dropout loss_weights ld_alpha f_divergence_type f_alpha_divergence_coef
    label_smoothing beta use_weighting discopop_tau sync_ref_model ref_model_mixup_alpha ref_model_sync_steps
"""


def test_no_field_is_new():
    """If one is, decide what the trainers do with it, and enter it above and in docs/training.md."""
    configs = (transformers.TrainingArguments, trl.SFTConfig, trl.DPOConfig)
    fields = {field.name for config in configs for field in dataclasses.fields(config)}
    assert sorted(fields) == sorted((FOLLOWED + FOLLOWED_OR_REFUSED + SAME_LOSSES + NOT_OF_DATA).split())
    in_accelerator_config = {
        field.name for field in dataclasses.fields(transformers.trainer_pt_utils.AcceleratorConfig)
    }
    assert in_accelerator_config == {
        *("split_batches", "dispatch_batches", "even_batches", "use_seedable_sampler", "non_blocking"),
        *("gradient_accumulation_kwargs", "use_configured_state"),
    }


@pytest.fixture(scope="module")
def dataset(make_dataset):
    return make_dataset(60, keep=["id"])


@pytest.mark.parametrize("event", ["on_step_begin", "on_pre_optimizer_step", "on_step_end"])
def test_a_preemption_at_any_moment_skips_no_batch(dataset, tmp_path, event):
    def trainer():
        arguments = {"max_steps": 6, "gradient_accumulation_steps": 2, "enable_jit_checkpoint": True}
        return make("Trainer", tmp_path, None, arguments, train_dataset=dataset)

    first = trainer()
    (saver,) = [callback for callback in first.callback_handler.callbacks if hasattr(callback, "jit_manager")]

    def preempt(args, state, control, **_):
        saver.jit_manager.is_checkpoint_requested = state.global_step == 3

    signal = transformers.TrainerCallback()
    setattr(signal, event, preempt)
    first.callback_handler.callbacks.insert(0, signal)
    first.train()
    (resumed := trainer()).train(str(tmp_path / "checkpoint-3"))
    assert resumed.seen == ids(islice(Stream(dataset, 2, global_batch_size=4), 6, 12))


@pytest.mark.parametrize("as_stream", [False, True])
def test_a_smaller_batch_starts_where_the_user_sought(dataset, tmp_path, as_stream):
    class Small(transformers.LlamaForCausalLM):
        def forward(self, input_ids, attention_mask=None, labels=None, **options):
            if len(input_ids) > 3:
                raise torch.OutOfMemoryError("CUDA out of memory.")
            return super().forward(input_ids, attention_mask, labels=labels, **options)

    model = small_model()
    model.__class__ = Small
    arguments = {"max_steps": 4, "per_device_train_batch_size": 4, "auto_find_batch_size": True}
    trainer = make(
        "Trainer", tmp_path, model, arguments, train_dataset=StreamDataset(dataset, 4) if as_stream else dataset
    )
    trainer.train_dataset.seek(5)
    trainer.train()
    in_order = [batch["input_ids"][0, 0] for batch in Stream(dataset, 1)]
    assert [row[0] for batch in trainer.seen[1:] for row in batch] == in_order[20:32]


def test_a_sequential_run_has_the_stored_order_and_other_strategies_are_refused(dataset, tmp_path):
    arguments = {"max_steps": 3, "train_sampling_strategy": "sequential"}
    trainer = make("Trainer", tmp_path, None, arguments, train_dataset=dataset)
    trainer.train()
    assert trainer.seen == ids(islice(Stream(dataset, 2, shuffle=False), 3))
    with pytest.raises(UsageError, match="has shuffle=True"):
        make("Trainer", tmp_path, None, arguments, train_dataset=StreamDataset(dataset, 2, shuffle=True))
    with pytest.raises(UsageError, match="group_by_length"):
        make("Trainer", tmp_path, None, {"train_sampling_strategy": "group_by_length"}, train_dataset=dataset)


@pytest.mark.parametrize(
    ("splits", "rows"),
    [("train test validation", 3), ("train test holdout", 2), ("train_sft holdout", 2), ("train test_a dev", 3)],
)
def test_a_url_means_a_held_out_split(tmp_path, numbers, splits, rows):
    sources = {
        name: [str(write(tmp_path / f"{n}.jsonl", counting([3] * n)))] for n, name in enumerate(splits.split(), 1)
    }
    build([], tmp_path / "set", numbers, splits=sources)
    trainer = make("Trainer", tmp_path, compute_metrics=label_sum)
    assert trainer.evaluate(str(tmp_path / "set"))["eval_rows"] == rows
    assert len(trainer.predict(str(tmp_path / "set")).predictions) == rows


@pytest.mark.parametrize(("splits", "problem"), [("train", "no split that is held out"), ("test_a test_b", "several")])
def test_a_url_never_means_training_data_or_a_guess(tmp_path, numbers, splits, problem):
    sources = {name: [str(write(tmp_path / f"{n}.jsonl", ["1 2"]))] for n, name in enumerate(splits.split())}
    build([], tmp_path / "set", numbers, splits=sources)
    url = str(tmp_path / "set")
    trainer = make("Trainer", tmp_path)
    for use in (trainer.evaluate, trainer.predict, lambda url: make("Trainer", tmp_path, eval_dataset=url)):
        with pytest.raises(UsageError, match=rf"{problem}.*shardmill.Dataset\(.*split="):
            use(url)


def test_a_mix_gives_each_parts_loss(make_dataset, tmp_path):
    parts = [
        make_dataset(size, start, output=tmp_path / name) for size, start, name in ((9, 1, "web"), (4, 999, "books"))
    ]
    trainer = make("Trainer", tmp_path)
    metrics = trainer.evaluate(Mix({parts[0]: 1}, changes={5: {parts[1]: 1}}))
    alone = [trainer.evaluate(part)["eval_loss"] for part in parts]
    assert [metrics["eval_web_loss"], metrics["eval_books_loss"]] == pytest.approx(alone)
    assert min(alone) < metrics["eval_loss"] < max(alone)


def test_a_mix_changes_within_a_run_that_resumes(make_dataset, tmp_path):
    web, books = make_dataset(30), make_dataset(20, 999)
    mix = Mix({web: 1}, changes={4: {web: 1, books: 3}})
    arguments = {"max_steps": 9, "save_strategy": "steps", "save_steps": 3}
    make("Trainer", tmp_path, None, arguments, train_dataset=mix).train()
    for step in (3, 6):
        resumed = make("Trainer", tmp_path / "next", None, arguments, train_dataset=mix)
        resumed.train(str(tmp_path / f"checkpoint-{step}"))
        assert resumed.seen == ids(islice(Stream(mix, 2), step, 9))


def test_drop_last_leaves_out_an_evaluations_short_batch(dataset, tmp_path):
    arguments = {"dataloader_drop_last": True, "per_device_eval_batch_size": 7}
    assert make("Trainer", tmp_path, None, arguments, compute_metrics=label_sum).evaluate(dataset)["eval_rows"] == 56


def test_columns_in_label_names_reach_the_loss(tmp_path, numbers):
    records = [{"text": "1 2", "tags": [0, 1, 0], "weight": 0.5}, {"text": "3", "tags": [1, 0], "weight": 2.0}]
    build(write(tmp_path / "in.jsonl", records), tmp_path / "set", numbers, keep=["tags,weight"])
    arguments = {"label_names": ["tags", "weight"], "train_sampling_strategy": "sequential"}
    batch = next(
        iter(make("Trainer", tmp_path, None, arguments, train_dataset=tmp_path / "set").get_train_dataloader())
    )
    assert (batch["tags"].tolist(), batch["weight"].tolist()) == ([[0, 1, 0], [1, 0, -100]], [0.5, 2.0])
    assert "tags_lengths" not in batch


def test_a_mixture_of_experts_gives_its_metrics(dataset, tmp_path):
    model = small_model("mixtral", num_local_experts=2, output_router_logits=True)
    arguments = {"per_device_eval_batch_size": 7}
    assert make("Trainer", tmp_path, model, arguments, compute_metrics=label_sum).evaluate(dataset)["eval_rows"] == 60


def test_data_parallel_does_not_hide_a_model_that_needs_one_row():
    class AsFlashAttention(NeedsOneRow):
        def forward(self, input_ids, position_ids=None, **options):
            if len(input_ids) == 1:
                return transformers.LlamaForCausalLM.forward(
                    self, input_ids, position_ids=position_ids, use_cache=False
                )
            return super().forward(input_ids, position_ids, **options)

    class OnTwoDevices(torch.nn.DataParallel):
        def forward(self, input_ids, position_ids, **options):
            rows = [
                self.module(ids[None], places[None]).logits for ids, places in zip(input_ids, position_ids, strict=True)
            ]
            return {"logits": torch.cat(rows)}

    model = small_model()
    assert choose_batch_format(torch.nn.DataParallel(model), "cpu").__name__ == "as_rows"
    model.__class__ = AsFlashAttention
    with pytest.raises(UsageError, match="torchrun"):
        choose_batch_format(OnTwoDevices(model), "cpu")


def as_ids(batch):
    tokens = torch.tensor([json.loads(text) for text in batch["stored"]])
    return {"input_ids": tokens, "labels": tokens}


def test_a_trainer_runs_a_decode_function_in_its_workers(tmp_path):
    build(write(tmp_path / "in.jsonl", [{"stored": f"[{n}, 2, 3]"} for n in range(1, 10)]), tmp_path / "set")
    arguments = {"max_steps": 4, "dataloader_num_workers": 2, "per_device_eval_batch_size": 2}
    source = StreamDataset(tmp_path / "set", 2, decode=as_ids)
    trainer = make("Trainer", tmp_path, None, arguments, train_dataset=source, compute_metrics=label_sum)
    trainer.train()
    assert trainer.seen == [as_ids(batch)["input_ids"].tolist() for batch in Stream(tmp_path / "set", 2)]
    assert trainer.evaluate(source)["eval_label_sum"] == 45 + 9 * 5


@pytest.mark.parametrize(
    ("arguments", "problem"),
    [
        ({"completion_only_loss": False}, "completion_only_loss is False"),
        ({"max_length": 64, "truncation_mode": "keep_end"}, "truncation_mode"),
        ({"eos_token": "7"}, "don't end with that"),
    ],
)
def test_sft_refuses_what_the_build_did_otherwise(tmp_path, numbers, arguments, problem):
    source = write(tmp_path / "in.jsonl", [{"q": "1 2", "a": " 3"}] * 2)
    build(source, tmp_path / "set", numbers, prompt_column="q", completion_column="a")
    with pytest.raises(UsageError, match=problem):
        make("SFTTrainer", tmp_path, None, arguments, train_dataset=Dataset(tmp_path / "set"), tokenizer=numbers)


def test_sft_refuses_another_text_column(tmp_path, numbers):
    build(write(tmp_path / "in.jsonl", [{"body": "1 2"}] * 2), tmp_path / "set", numbers, text_column="body")
    options = {"train_dataset": tmp_path / "set", "tokenizer": numbers}
    make("SFTTrainer", tmp_path, None, {"dataset_text_field": "body"}, **options)
    with pytest.raises(UsageError, match="--text-column title"):
        make("SFTTrainer", tmp_path, None, {"dataset_text_field": "title"}, **options)

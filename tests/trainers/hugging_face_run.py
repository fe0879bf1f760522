"""Small real models and trainers that note what they are given. As a program, it runs under torchrun."""

import json
import sys
from pathlib import Path

import torch
import transformers

import shardmill
from shardmill.torch import StreamDataset

SIZES = {"vocab_size": 6000, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}


def small_model(kind="llama", head=transformers.AutoModelForCausalLM, **sizes):
    torch.manual_seed(0)
    usual = {"intermediate_size": 32, "num_key_value_heads": 2, "initializer_range": 0.5}
    ids = {"pad_token_id": 0, "bos_token_id": 0, "eos_token_id": 0}
    return head.from_config(transformers.AutoConfig.for_model(kind, **SIZES | usual | ids | sizes))


def make(kind, folder, model=None, arguments=None, **options):
    usual = {"output_dir": str(folder), "use_cpu": True, "report_to": "none", "disable_tqdm": True, "bf16": False}
    usual |= {"per_device_train_batch_size": 2, "per_device_eval_batch_size": 6, "save_strategy": "no", "data_seed": 0}
    config = transformers.TrainingArguments
    if "SFT" in kind or "DPO" in kind:
        import trl

        config = trl.SFTConfig if "SFT" in kind else trl.DPOConfig
        options["processing_class"] = transformers.AutoTokenizer.from_pretrained(options.pop("tokenizer"))
    options.pop("tokenizer", None)
    if kind.startswith("stock"):  # Either "stock" alone, or with the name of one of TRL's trainers.
        base = getattr(trl, kind.removeprefix("stock ")) if " " in kind else transformers.Trainer
    else:
        base = getattr(shardmill.transformers, kind)

    class Noting(base):
        def training_step(self, model, inputs, *rest):
            self.seen.append(inputs["input_ids"].tolist())
            return super().training_step(model, inputs, *rest)

    trainer = Noting(model or small_model(), args=config(**usual | (arguments or {})), **options)
    trainer.seen = []
    return trainer


def label_sum(prediction):
    labels = prediction.label_ids
    return {"rows": len(labels), "label_sum": int(labels[labels > 0].sum())}


def train(kind, url, tokenizer, folder, resume=None, accumulation=2):
    """Returns this process's batches, and the metrics of an evaluation."""
    arguments = {"num_train_epochs": 3, "gradient_accumulation_steps": accumulation}
    arguments |= {"save_strategy": "steps", "save_steps": 2}
    options = {"train_dataset": url, "eval_dataset": shardmill.Dataset(url), "seq_len": 8, "compute_metrics": label_sum}
    trainer = make(kind, folder, arguments=arguments, tokenizer=tokenizer, **options)
    trainer.train(resume)
    return trainer.seen, trainer.evaluate()


def refusals(url, folder):
    from accelerate import Accelerator

    def prepared(workers):
        loader = torch.utils.data.DataLoader(StreamDataset(url, 2, 8), batch_size=None, num_workers=workers)
        return list(Accelerator(cpu=True).prepare(loader))

    def stock(**config):
        options = {"train_dataset": StreamDataset(url, 2, 8), "data_collator": lambda batches: batches[0]}
        make("stock", folder, None, {"per_device_train_batch_size": 1, "accelerator_config": config}, **options).train()

    for run in (stock, lambda: stock(dispatch_batches=False), lambda: prepared(0), lambda: prepared(1)):
        try:
            yield str(run())
        except shardmill.ShardmillError as error:
            yield str(error)


if __name__ == "__main__":
    url, tokenizer, folder = sys.argv[1:]
    results = {kind: train(kind, url, tokenizer, f"{folder}/{kind}") for kind in ("Trainer", "SFTTrainer")}
    torch.distributed.barrier()
    results["resumed"] = train("Trainer", url, tokenizer, f"{folder}/next", f"{folder}/Trainer/checkpoint-12")
    results["refusals"] = list(refusals(url, folder))
    Path(folder, f"{torch.distributed.get_rank()}.json").write_text(json.dumps(results))
    torch.distributed.destroy_process_group()  # A thread of gloo's that is still at work would abort the exit.

"""Fit a Lightning module on a stream, and note each batch. As a program, it does so on two processes."""

import json
import sys
from pathlib import Path

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from shardmill import ShardmillError
from shardmill.lightning import StreamLoader
from shardmill.torch import StreamDataset

QUIET = {"accelerator": "cpu", "logger": False, "enable_progress_bar": False, "enable_model_summary": False}


class Noting(lightning.LightningModule):
    """`make_loader` takes the trainer, and returns the training loader."""

    def __init__(self, make_loader):
        super().__init__()
        self.make_loader = make_loader
        self.weight = torch.nn.Parameter(torch.ones(1))
        self.seen = []
        self.validated = []

    def train_dataloader(self):
        return self.make_loader(self.trainer)

    def training_step(self, batch, index):
        batches = batch if isinstance(batch, list) else [batch]
        self.seen += [one["input_ids"].tolist() for one in batches]
        return self.weight.sum()

    def validation_step(self, batch, index):
        if isinstance(batch, dict):
            self.validated.append(batch["input_ids"].tolist())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


class Scheduled(Noting):
    """As a learning rate schedule does, it makes Lightning set up the loader before the checkpoint is restored."""

    def configure_optimizers(self):
        assert self.trainer.estimated_stepping_batches
        return super().configure_optimizers()


def fit(make_loader, folder, saving, resume=None, *, make_validation=None, kind=Noting, callbacks=(), **options):
    saver = ModelCheckpoint(folder, "{step}", save_top_k=-1, enable_version_counter=False, **saving)
    trainer = lightning.Trainer(callbacks=[saver, *callbacks], **QUIET, **options)
    module = kind(make_loader)
    trainer.fit(module, val_dataloaders=make_validation and make_validation(trainer), ckpt_path=resume)
    return module


if __name__ == "__main__":
    url, folder, epochs, *resume = sys.argv[1:]
    # Both are made before Lightning has started its processes.
    training = StreamDataset(url, 4, 8, epochs=json.loads(epochs))
    validation = StreamDataset(url, 4, 8, shuffle=False)
    module = fit(
        lambda trainer: StreamLoader(training, trainer),
        folder,
        {"every_n_train_steps": 5},
        *resume,
        make_validation=lambda trainer: StreamLoader(validation, trainer),
        devices=2,
        strategy="ddp",
        max_steps=30,
        num_sanity_val_steps=0,
        val_check_interval=9,
    )
    results = {"seen": module.seen, "validated": list(module.validated), "refusal": ""}
    try:
        module.trainer.validate(module, torch.utils.data.DataLoader(validation, batch_size=None))
    except ShardmillError as error:
        results["refusal"] = str(error)
    Path(folder, f"{module.global_rank}.json").write_text(json.dumps(results))

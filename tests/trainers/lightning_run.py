"""Fit a Lightning module on a stream, and note each batch. As a program, it does so on two processes."""

import json
import sys
from pathlib import Path

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint


class Noting(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.ones(1)), []

    def training_step(self, batch, index):
        self.seen.append(batch["input_ids"].tolist())
        return self.weight.sum()

    def validation_step(self, batch, index):
        pass

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def fit(loader, folder, saving, resume=None, validation=None, **options):
    saver = ModelCheckpoint(folder, "{step}", save_top_k=-1, **saving)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer, module = lightning.Trainer(accelerator="cpu", callbacks=[saver], **quiet, **options), Noting()
    trainer.fit(module, loader, validation, ckpt_path=resume)
    return trainer.global_rank, module.seen


if __name__ == "__main__":
    from torchdata.stateful_dataloader import StatefulDataLoader

    from shardmill.torch import StreamDataset

    url, folder, epochs, *resume = sys.argv[1:]
    loader = StatefulDataLoader(StreamDataset(url, 4, 8, epochs=json.loads(epochs)), batch_size=None)
    options = {"devices": 2, "strategy": "ddp", "max_steps": 30}
    rank, seen = fit(loader, folder, {"every_n_train_steps": 5}, *resume, **options)
    Path(folder, f"{rank}.json").write_text(json.dumps(seen))

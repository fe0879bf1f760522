"""Train a tiny GPT on CPUs. Stop it at any time, and resume it on any number of processes.

torchrun --nproc-per-node 2 examples/train_gpt.py s3://sets/web --checkpoint gpt.pt
"""

import argparse
import os

import torch
import torch.distributed as dist
from torch import nn
from torchdata.stateful_dataloader import StatefulDataLoader

import shardmill
from shardmill.torch import StreamDataset

GLOBAL_BATCH = 8


class TinyGPT(nn.Module):
    """One transformer block. Called with a batch of ids, it returns the loss of predicting each next token."""

    def __init__(self, vocab_size: int, seq_len: int, width: int = 32) -> None:
        super().__init__()
        self.tokens = nn.Embedding(vocab_size, width)
        self.positions = nn.Embedding(seq_len, width)
        self.block = nn.TransformerEncoderLayer(width, 4, 4 * width, dropout=0.0, batch_first=True, norm_first=True)
        self.head = nn.Linear(width, vocab_size)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        causal = nn.Transformer.generate_square_subsequent_mask(ids.shape[1])
        hidden = self.block(self.tokens(ids) + self.positions.weight, causal, is_causal=True)
        logits = self.head(hidden[:, :-1])
        next_ids = ids[:, 1:]
        return nn.functional.cross_entropy(logits.flatten(0, 1), next_ids.flatten())


def save_checkpoint(path: str, stateful: dict, step: int) -> None:
    """Write a new file and rename it, so that a kill never leaves half a checkpoint."""
    states = {name: component.state_dict() for name, component in stateful.items()}
    torch.save(states | {"step": step}, f"{path}.new")
    os.replace(f"{path}.new", path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset")
    parser.add_argument("--checkpoint", default="gpt.pt")
    parser.add_argument("--seq-len", type=int, default=64)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--save-every", type=int, default=20)
    args = parser.parse_args()

    dist.init_process_group("gloo")
    dataset = shardmill.Dataset(args.dataset)
    batches = StreamDataset(dataset, GLOBAL_BATCH // dist.get_world_size(), args.seq_len, epochs=None)
    loader = StatefulDataLoader(batches, batch_size=None)

    torch.manual_seed(0)
    model = nn.parallel.DistributedDataParallel(TinyGPT(dataset.vocab_size, args.seq_len))
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    stateful = {"model": model, "optimizer": optimizer, "loader": loader}
    steps_done = 0
    if os.path.exists(args.checkpoint):
        saved = torch.load(args.checkpoint)
        steps_done = saved["step"]
        for name, component in stateful.items():
            component.load_state_dict(saved[name])

    for step, batch in zip(range(steps_done + 1, args.steps + 1), loader, strict=False):
        loss = model(batch["input_ids"])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        total = loss.detach()
        dist.all_reduce(total)
        if dist.get_rank() == 0:  # The stream's state is the same on every rank, so one copy is enough.
            print(f"step {step} loss {total / dist.get_world_size():.5f}")
            if step % args.save_every == 0:
                save_checkpoint(args.checkpoint, stateful, step)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

"""A stream under `transformers.Trainer` itself, which takes each batch for one sample."""

from typing import Any

import torch

from shardmill.errors import UsageError

_STACKING = ("default_data_collator", "DataCollatorWithPadding")


def refuse_stacked_batches(trainer: Any) -> None:
    """Its collator stacks batches into three dimensions. A few models, such as GPT-2, flatten those again."""
    collator, model = trainer.data_collator, trainer.model
    if (
        getattr(collator, "__name__", type(collator).__name__) not in _STACKING
        or not hasattr(model, "get_input_embeddings")
        or any(
            getattr(trainer, method).__module__ != "transformers.trainer"
            for method in ("get_train_dataloader", "compute_loss", "_prepare_inputs")
        )
    ):
        return
    was_training = model.training
    try:
        with torch.no_grad():
            model.eval()(input_ids=torch.zeros((1, 3, 5), dtype=torch.long, device=model.device))
    except (RuntimeError, ValueError) as error:
        raise UsageError(
            f"a stream gives whole batches, which transformers.Trainer would stack, and {type(model).__name__} "
            "can't take that. Use shardmill.transformers.Trainer in its place."
        ) from error
    finally:
        model.train(was_training)

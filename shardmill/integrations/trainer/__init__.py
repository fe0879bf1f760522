"""Hugging Face's trainers, fed from streams.

`base`, `sft` and `dpo` hold the trainers. They replace the base class's loaders with those of `train_loader` and
`eval_loader`, which Accelerate never sees, since a stream is one process's share already.
"""

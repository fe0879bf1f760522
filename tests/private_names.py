"""Every private or undocumented name of another package that shardmill uses.

Each has a check that fails when the name goes, and each of these packages has an upper bound in pyproject.toml. Before
raising a bound, run `.ci/run` with the new version. `test_dependencies.py` and `trainers/test_private_names.py` hold
the source to this list.
"""

import inspect
import pkgutil
import re
from typing import NamedTuple


class PrivateName(NamedTuple):
    package: str  # as pyproject.toml names it
    owner: str  # the module or class that has the name
    name: str
    used_in: str
    is_set_at_run_time: bool = False  # such as an attribute of instances, which is looked for in the owner's source

    def __str__(self):
        return f"{self.owner}.{self.name}"

    def check(self):
        assert self._is_there(), f"{self} is gone. See {self.used_in}."

    def _is_there(self):
        owner = pkgutil.resolve_name(self.owner)
        if not self.is_set_at_run_time:
            return hasattr(owner, self.name)
        if inspect.ismodule(owner):  # The name is a key of some dict.
            return f'"{self.name}"' in inspect.getsource(owner)
        assignment = re.compile(rf"(self\.|\n    ){self.name}(:| =)")
        package = self.owner.partition(".")[0]
        bases = [base for base in owner.__mro__ if base.__module__.startswith(package)]
        return any(assignment.search(inspect.getsource(base)) for base in bases)


def _names(package, owner, used_in, *, attributes=(), set_at_run_time=()):
    return [
        *(PrivateName(package, owner, name, used_in) for name in attributes),
        *(PrivateName(package, owner, name, used_in, is_set_at_run_time=True) for name in set_at_run_time),
    ]


OF_BUILDING_AND_READING = [
    *_names("botocore", "botocore.httpsession", "shardmill/storage/s3_ranges.py", attributes=["get_cert_path"]),
    *_names("distributed", "distributed.Worker", "flows/worker.py", set_at_run_time=["state"]),
    *_names("distributed", "distributed.worker_state_machine.WorkerState", "flows/worker.py", attributes=["tasks"]),
    *_names("distributed", "distributed.Scheduler", "flows/clusters/base.py", set_at_run_time=["_broker"]),
    *_names("distributed", "distributed.broker.Broker", "flows/clusters/base.py", attributes=["truncate"]),
    *_names("distributed", "distributed.dashboard.scheduler", "flows/clusters/dashboard.py", attributes=["connect"]),
    *_names(
        "distributed",
        "distributed.Scheduler",
        "flows/clusters/dashboard.py",
        set_at_run_time=["http_application", "http_server"],
    ),
    *_names("fsspec", "fsspec.AbstractFileSystem", "shardmill/storage/location.py", attributes=["_strip_protocol"]),
    *_names("fsspec", "fsspec.implementations.http.HTTPStreamFile", "shardmill/storage/web.py", set_at_run_time=["r"]),
    *_names("gcsfs", "gcsfs.core.GCSFileSystem", "shardmill/storage/remote.py", attributes=["_request"]),
    *(
        name
        for service in ("prefect.events.worker.EventsWorker", "prefect.logging.handlers.APILogWorker")
        for name in [
            *_names("prefect", service, "flows/api.py", attributes=["drain_all"]),
            *_names("prefect", service, "flows/sender.py", attributes=["_instances"]),
            *_names("prefect", service, "flows/sender.py", set_at_run_time=["_done_event", "_loop"]),
        ]
    ),
    *_names("python", "tarfile.TarFile", "shardmill/sources/archives.py", set_at_run_time=["members"]),
]

_GUARDS = "shardmill/integrations/guards.py"
_TRAINER = "shardmill/integrations/trainer/base.py"
_TRL_TRAINERS = "shardmill/integrations/trainer/trl_base.py"
_LIGHTNING = "shardmill/integrations/lightning.py"

OF_TRAINING = [
    *_names(
        "accelerate",
        "accelerate.data_loader",
        "shardmill/integrations/trainer/eval_loader.py",
        attributes=["DataLoaderStateMixin"],
    ),
    *_names(
        "accelerate",
        "accelerate.data_loader",
        "shardmill/reader/callers.py",
        attributes=["DataLoaderDispatcher", "IterableDatasetShard"],
    ),
    *_names("lightning", "lightning.pytorch.Trainer", _LIGHTNING, attributes=["distributed_sampler_kwargs"]),
    *_names(
        "lightning",
        "lightning.pytorch.loops.fit_loop._FitLoop",
        _LIGHTNING,
        attributes=["batch_idx"],
        set_at_run_time=["_combined_loader_states_to_load"],
    ),
    *_names(
        "lightning", "lightning.pytorch.loops", _GUARDS, attributes=["fetchers", "evaluation_loop", "prediction_loop"]
    ),
    *_names("lightning", "lightning.pytorch.trainer", _GUARDS, attributes=["call"]),
    *_names(
        "torchdata",
        "torchdata.stateful_dataloader.stateful_dataloader",
        "shardmill/reader/state.py",
        set_at_run_time=["_snapshot", "_worker_snapshots"],
    ),
    *_names(
        "torchdata",
        "torchdata.stateful_dataloader.incremental_state",
        "shardmill/reader/state.py",
        set_at_run_time=["dataset_state"],
    ),
    *_names(
        "transformers",
        "transformers.Trainer",
        _TRAINER,
        attributes=["_save", "_save_checkpoint", "_get_output_dir", "get_batch_samples"],
        set_at_run_time=["_train_batch_size", "gather_function"],
    ),
    *_names(
        "transformers",
        "transformers.trainer.Trainer",
        _GUARDS,
        attributes=["_prepare_inputs", "evaluation_loop", "get_batch_samples"],
    ),
    *_names("trl", "trl.SFTTrainer", _TRL_TRAINERS, attributes=["_prepare_dataset"]),
    *_names("trl", "trl.DPOTrainer", _TRL_TRAINERS, attributes=["_prepare_dataset"]),
]

PRIVATE_NAMES = OF_BUILDING_AND_READING + OF_TRAINING

"""The trainers still have the private names that shardmill uses, and its subclasses override no other."""

import pytest

import shardmill.transformers
from tests.private_names import OF_TRAINING


@pytest.mark.parametrize("private", OF_TRAINING, ids=str)
def test_a_private_name_is_still_there(private):
    private.check()


@pytest.mark.parametrize("name", ["Trainer", "SFTTrainer"])
def test_every_private_method_that_is_overridden_is_listed(name):
    ours, theirs = set(), set()
    for base in getattr(shardmill.transformers, name).__mro__:
        (ours if base.__module__.startswith("shardmill.") else theirs).update(vars(base))
    overridden = {method for method in ours & theirs if method.startswith("_") and not method.endswith("__")}
    assert "_save_checkpoint" in overridden
    assert overridden <= {private.name for private in OF_TRAINING}

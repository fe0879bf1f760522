"""Whatever reads all of a source's bytes is a step for the workers, and never runs in the flow's process."""

import os

from shardmill.tasks.build import protocol
from shardmill.tasks.run.executor import Executor
from shardmill.tasks.run.reporter import Reporter
from tests.support.building import column, counting, job, number_ids, write

TEXTS = counting([7] * 400)


class StepRecorder(Executor):
    def __init__(self, options):
        super().__init__(options)
        self.steps = []

    def start(self, name, tasks, requirements):
        self.steps.append(name)
        return super().start(name, tasks, requirements)


def test_cuts_are_found_and_touched_files_are_compared_in_steps(tmp_path, numbers):
    source = write(tmp_path / "in.csv", "text\n" + "".join(f'"{text.replace(" ", chr(10))}"\n' for text in TEXTS))
    described = job(source, tmp_path / "out", numbers, shard_size=3000)

    def steps_of_a_build():
        executor = StepRecorder(described.run)
        protocol.build(described, executor, Reporter())
        return executor.steps

    assert steps_of_a_build() == ["find-cuts", "build-shard"]
    assert steps_of_a_build() == []
    os.utime(source, (0, 0))
    assert steps_of_a_build() == ["compare-sources"]
    assert column(tmp_path / "out") == number_ids(TEXTS)

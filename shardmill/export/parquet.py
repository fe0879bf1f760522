"""Plain Parquet files, with a folder for each split, for tools that take a glob."""

from shardmill.export.format import ExportFormat
from shardmill.export.splits import ChosenSplits, ExportedSplit


class Parquet(ExportFormat):
    """The format of `--to parquet`. It holds every column, and so takes a dataset with no tokens too."""

    suffix = ".parquet"
    reads_folders = True

    def prefix(self, split: str, number: int) -> str:
        return f"{split}/{split}-{number:05}"

    def settings(self, splits: dict[str, ExportedSplit], chosen: ChosenSplits) -> str:
        return "\n".join(f"{name}: {split.folder}/*{self.suffix}" for name, split in splits.items())

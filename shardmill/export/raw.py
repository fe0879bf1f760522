"""Bare ids, one file a split, as nanoGPT reads them."""

from shardmill.export.format import ExportFormat


class Raw(ExportFormat):
    in_parts = False

    def name(self, split: str, number: int) -> str:
        return "val" if split == "validation" else split

    def settings(self, parts: dict[str, list[str]]) -> str:
        folder = next(iter(parts.values()))[0].rpartition("/")[0]
        lines = [f"data_dir = {folder!r}", f"vocab_size = {self.tokenizer.vocab_size}"]
        lines += [f"# Open the files with np.memmap(path, dtype=np.{self.dtype.name}, mode='r')."]
        if not parts.keys() & {"validation", "val"}:
            lines += ["# nanoGPT also needs val.bin. To get one, build with --validation-fraction."]
        return "\n".join(lines)

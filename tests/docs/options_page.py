"""Write docs/options.md from the options' declarations."""

from itertools import groupby

import click

from shardmill.cli.options import job_fields, make_option
from shardmill.options import GROUPS
from tests.support.building import ROOT

PAGE = ROOT / "docs/options.md"
INTRO = """# Options

These are the options of `shardmill build` and `shardmill preview`, and the parameters of the `build-dataset` flow.
In a job file, `--max-length 512` is `encode: {max_length: 512}`, and sources are the list `sources`. A size is
written like `512MiB` or `2GB`. `shardmill COMMAND --help` describes the other commands.
"""


def render():
    lines = [INTRO.rstrip()]
    for group, fields in groupby(job_fields(), lambda item: item[0]):
        lines += [f"\n## {group}\n\n{GROUPS[group].__doc__}"] if group else []
        lines += ["\n| flag | parameter | default | meaning |\n|---|---|---|---|"]
        for _, name, field in fields:
            option = make_option(name, field)
            value = "\\|".join(option.type.choices) if isinstance(option.type, click.Choice) else option.metavar
            flag, default = f"{option.opts[0]} {value or ''}".strip(), f"`{field.default}`" if field.default else ""
            meaning = field.description.replace("<|endoftext|>", "`<\\|endoftext\\|>`")
            lines.append(f"| `{flag}` | `{name}` | {default} | {meaning}{' Repeatable.' * option.multiple} |")
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render())

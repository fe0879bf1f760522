"""The command `shardmill browse`. Its imports wait until they are needed, so that --help is quick."""

import click

from shardmill.cli.looking import open_dataset
from shardmill.cli.options import storage_option
from shardmill.common.text import inert


@click.command()
@click.argument("url")
@click.option("--port", type=click.IntRange(0, 65535), metavar="N", help="Default: 8788, or another if that is taken.")
@storage_option
def browse(url: str, port: int | None, storage: tuple[str, ...]) -> None:
    """Look through the dataset at URL in a browser. The pages only read, and only this machine can open them."""
    from shardmill.browse.server import listen, serve

    version = open_dataset(url, storage)
    with listen(port) as listener:
        host, chosen_port = listener.getsockname()
        click.echo(f"{inert(str(version))} is at http://{host}:{chosen_port}/. Press Ctrl-C to stop.")
        serve(version, listener)

import sys

from shardmill.errors import UsageError, check_whole_install


def main() -> None:
    try:
        check_whole_install()
    except UsageError as error:
        sys.exit(f"error: {error}")
    from shardmill import cli

    cli.main()


if __name__ == "__main__":
    main()

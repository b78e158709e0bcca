"""The options that several commands share."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import click

from xla_dcp.errors import MalformedError
from xla_dcp.foreign.strict_json import parse_json
from xla_dcp.options import DEFAULT_MEMORY_LIMIT, size_in_bytes
from xla_dcp.stores.uris import StorageOptions

_Command = Callable[..., Any]
Keys = Sequence[str]
Storage = Sequence[StorageOptions]
_MAX_OPTIONS_BYTES = 1 << 20


def parse_size(text: object) -> int:
    if size := size_in_bytes(str(text)):
        return size
    raise click.BadParameter(f"{text!r} is not a size such as 500MB or 2GiB.")


def read_file(path: str, most: int) -> bytes:
    try:
        with Path(path).expanduser().open("rb") as file:
            return file.read(most)
    except (OSError, RuntimeError) as error:
        reason = getattr(error, "strerror", None) or error
        raise click.BadParameter(f"cannot read {path!r}: {reason}.") from None


def _parse_storage(text: str) -> StorageOptions:
    try:
        options = parse_json(read_file(text[1:], _MAX_OPTIONS_BYTES) if text[:1] == "@" else text)
    except MalformedError as error:
        raise click.BadParameter(f"not JSON or @FILE: {error}.") from None
    if not isinstance(options, dict):
        raise click.BadParameter('it takes a JSON object, such as {"token": "anon"}.')
    return options


def common_options(uris: int = 1) -> Callable[[_Command], _Command]:
    """`storage`, with the options for each URI, and `as_json`."""

    def for_each_uri(_: click.Context, __: click.Parameter, texts: Sequence[str]) -> Storage:
        given = [_parse_storage(text) for text in texts] or [None]
        if len(given) > uris:
            raise click.UsageError("--storage-options is given more often than there are URIs.")
        return given if len(given) == uris else given * uris

    twice = " Give it twice for each URI to have its own." * (uris > 1)
    storage = click.option(
        "--storage-options",
        "storage",
        metavar="JSON",
        multiple=True,
        callback=for_each_uri,
        help=f"Options for the file system, or @FILE to read them.{twice}",
    )
    as_json = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
    return lambda command: storage(as_json(command))


trusted_option = click.option(
    "--trusted", is_flag=True, help="Let the checkpoint's pickles run any code that they name."
)
key_option = click.option(
    "--key",
    "keys",
    metavar="KEY",
    multiple=True,
    help="Only this key, dotted prefix or shell pattern. May be repeated.",
)
memory_option = click.option(
    "--memory-limit",
    metavar="SIZE",
    type=parse_size,
    default=f"{DEFAULT_MEMORY_LIMIT >> 20}MiB",
    show_default=True,
    help="Memory for data in flight.",
)

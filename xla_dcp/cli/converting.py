"""`convert`, `average` and `add-stock-metadata`."""

from typing import Any, get_args

import click

from xla_dcp import limits
from xla_dcp.cli import arguments
from xla_dcp.cli.arguments import Keys, Storage
from xla_dcp.cli.output import counted, progress_bar, say, say_json, size_text
from xla_dcp.errors import CheckpointError
from xla_dcp.format.index import NativeCheckpoint
from xla_dcp.layout.json_rules import parse_rules
from xla_dcp.layout.rules import Rule, reverse
from xla_dcp.options import ReadOptions
from xla_dcp.restoring.opening import open_checkpoint
from xla_dcp.tools import convert as converting
from xla_dcp.tools.copying import add_stock_section, has_stock_section
from xla_dcp.tools.selection import Choice
from xla_dcp.tools.targets import Format, find_target


def _read_rules(_: click.Context, __: click.Parameter, paths: Keys) -> list[Rule]:
    files = ((arguments.read_file(path, limits.MAX_RULES_BYTES + 1), repr(path)) for path in paths)
    return [rule for data, where in files for rule in parse_rules(data, where)]


@click.command()
@click.argument("src")
@click.argument("dst")
@click.option("--to", type=click.Choice(get_args(Format)), help="The format, whatever DST's name.")
@arguments.key_option
@click.option("--exclude", metavar="KEY", multiple=True, help="Like --key, but leaves keys out.")
@click.option(
    "--layout",
    metavar="FILE",
    multiple=True,
    callback=_read_rules,
    help="JSON rules that fuse, split, stack, transpose or resize tensors, before keys are chosen.",
)
@click.option("--reverse", is_flag=True, help="Apply the rules of --layout backwards.")
@click.option("--strip-prefix", metavar="PREFIX", default="", help="Take a dotted prefix off keys.")
@click.option("--unwrap", is_flag=True, help="Take _orig_module and other wrappers out of keys.")
@click.option(
    "--dtype",
    type=click.Choice(["bfloat16", "float16", "float32", "float64"]),
    help="Cast floating-point tensors.",
)
@click.option(
    "--max-shard-size",
    metavar="SIZE",
    type=arguments.parse_size,
    help="For a folder of safetensors.  [default: 5GB]",
)
@click.option("--overwrite", is_flag=True, help="Replace an existing target.")
@arguments.trusted_option
@arguments.memory_option
@arguments.common_options(uris=2)
def convert(src: str, dst: str, storage: Storage, as_json: bool, **flags: Any) -> None:
    """Copy a checkpoint, or write it in another format.

    SRC's format is detected. DST is one file if it ends in .safetensors, .pt, .pth, .bin or .ckpt,
    and otherwise a folder in xla_dcp's own format. With `--to safetensors`, a folder gets shards
    and the Hugging Face index.
    """
    for_source, for_target = storage
    target = find_target(dst, flags["to"], for_target)
    shard_bytes, trusted = flags["max_shard_size"], flags["trusted"]
    if shard_bytes and not target.is_sharded:
        raise click.UsageError("--max-shard-size needs a folder as DST, and --to safetensors.")
    choice = Choice(flags["keys"], flags["exclude"], flags["strip_prefix"], flags["unwrap"])
    if flags["reverse"] and not flags["layout"]:
        raise click.UsageError("--reverse needs --layout.")
    rules = reverse(flags["layout"]) if flags["reverse"] else flags["layout"]
    how = converting.Conversion(choice, flags["dtype"], shard_bytes, flags["overwrite"], rules)
    source = open_checkpoint(src, for_source, trusted=trusted)
    with progress_bar("converting") as progress:
        options = ReadOptions(
            memory_limit=flags["memory_limit"], trusted=trusted, progress=progress
        )
        done = converting.convert(source, target, how, options)
    if as_json:
        places = {"source": source.uri, "target": target.uri, "format": target.format}
        say_json(places | {"keys": done.keys, "bytes": done.nbytes, "left_out": done.left_out})
    else:
        what = f"{counted(done.keys, 'key')}, {size_text(done.nbytes)}"
        say(f"wrote {target.uri} in the {target.format} format: {what}")


@click.command(short_help="Write the mean of several checkpoints.")
@click.argument("checkpoints", metavar="CHECKPOINT...", nargs=-1, required=True)
@click.option("--output", metavar="URI", required=True, help="Named as convert's DST is.")
@click.option("--to", type=click.Choice(get_args(Format)), help="The format, whatever the name.")
@arguments.key_option
@click.option("--exclude", metavar="KEY", multiple=True, help="Like --key, but leaves keys out.")
@click.option("--overwrite", is_flag=True, help="Replace an existing target.")
@arguments.trusted_option
@arguments.memory_option
@arguments.common_options(uris=2)
def average(checkpoints: Keys, output: str, storage: Storage, as_json: bool, **flags: Any) -> None:
    """Write the mean of the checkpoints' floating-point tensors, and the rest of the last one."""
    target, trusted = find_target(output, flags["to"], storage[1]), flags["trusted"]
    choice = Choice(flags["keys"], flags["exclude"])
    how = converting.Conversion(choice, None, None, flags["overwrite"])
    sources = [open_checkpoint(uri, storage[0], trusted=trusted) for uri in checkpoints]
    with progress_bar("averaging") as progress:
        limit = flags["memory_limit"]
        options = ReadOptions(memory_limit=limit, trusted=trusted, progress=progress)
        done = converting.convert(sources[-1], target, how, options, averaged_with=sources[:-1])
    if as_json:
        places = {"sources": [one.uri for one in sources], "target": target.uri}
        figures = {"keys": done.keys, "bytes": done.nbytes, "left_out": done.left_out}
        say_json({**places, "format": target.format, **figures})
    else:
        what = f"{counted(done.keys, 'key')}, {size_text(done.nbytes)}"
        say(f"wrote the mean of {counted(len(sources), 'checkpoint')} to {target.uri}: {what}")


@click.command("add-stock-metadata", short_help="Make a checkpoint readable by stock PyTorch.")
@click.argument("uri")
@arguments.trusted_option
@arguments.common_options()
def add_stock_metadata(uri: str, trusted: bool, storage: Storage, as_json: bool) -> None:
    """Let stock PyTorch read a save made with stock_metadata=False."""
    checkpoint = open_checkpoint(uri, storage[0], trusted=trusted)
    if not isinstance(checkpoint, NativeCheckpoint):
        raise CheckpointError(f"{checkpoint.uri} is not in xla_dcp's format; see `xla-dcp convert`")
    if added := not has_stock_section(checkpoint):
        add_stock_section(checkpoint, trusted=trusted)
    if as_json:
        say_json({"uri": checkpoint.uri, "added": added})
    else:
        say(f"{checkpoint.uri} {'now has' if added else 'already has'} the stock metadata")

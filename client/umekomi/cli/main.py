"""The commands and their flags."""

from __future__ import annotations

import argparse
import json
import os
import signal
import sys
from pathlib import Path

from umekomi import BertClient, UmekomiError, __version__
from umekomi.cli import jobs, status
from umekomi.files.layout import Layout
from umekomi_shared.option_flags import add_option_flags, given_options, with_number_lists_last
from umekomi_shared.options import options_of

_FILE_COMMANDS = {
    "encode": "a vector for each text of a file",
    "similarity": "the cosine of each text with every text, or with its --pair-column",
    "tokenize": "the words, morphemes and tokens of each text",
    "classify": "the label and the scores of each text",
}
_SIMILARITY_OPTIONS = set(options_of("encode")) - {"normalize", "dtype"}


def main() -> None:
    arguments = _parser().parse_args(with_number_lists_last(sys.argv[1:]))
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with BertClient(arguments.server) as client:
            arguments.run(client, arguments)
        sys.stdout.flush()
    except BrokenPipeError:  # as after `| head`
        os._exit(141)
    except (UmekomiError, OSError) as error:
        sys.exit(f"umekomi: {error}")
    except KeyboardInterrupt:
        print("umekomi: interrupted; with --output, the same command goes on from here", file=sys.stderr)
        sys.exit(130)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="umekomi", description="The client of a umekomi server.")
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        own = commands.add_parser(name, help=summary, description=summary)
        own.add_argument("--server", metavar="ADDRESS", help="by default $UMEKOMI_SERVER, else localhost:5550")
        return own

    for name, summary in _FILE_COMMANDS.items():
        own = command(name, summary)
        own.add_argument("file", help="text, CSV, TSV, JSON, xlsx or Parquet, also as .gz; - is standard input")
        own.add_argument(
            "-o",
            "--output",
            type=Path,
            help=".npy, .jsonl, .parquet or, unless for vectors, .csv; by default JSON Lines are printed",
        )
        own.add_argument("--overwrite", action="store_true", help="replace an output that exists")
        own.add_argument("--column", help="the column of texts")
        own.add_argument("--pair-column", help="the column of the second text of each pair")
        own.add_argument("--id-column", help="a column to copy to the output")
        own.add_argument("--no-progress", action="store_true", help="show no progress bar")
        Layout.add_flags(own)
        add_option_flags(own, _SIMILARITY_OPTIONS if name == "similarity" else options_of(name))
        own.set_defaults(run=jobs.run)

    own = command("neighbors", "the nearest words, or an analogy, from a server of word vectors")
    own.add_argument("positive", nargs="+", metavar="WORD")
    own.add_argument("--negative", nargs="+", default=[], metavar="WORD", help="words to subtract")
    add_option_flags(own, ("top", "measure"))
    own.set_defaults(run=_neighbors)

    own = command("status", "workers, queues, throughput, latency and the bottleneck")
    own.add_argument("--json", action="store_true")
    own.set_defaults(run=_status)
    return parser


def _neighbors(client: BertClient, arguments: argparse.Namespace) -> None:
    found = client.neighbors(arguments.positive, arguments.negative, **given_options(arguments))
    for word, score in found:
        print(f"{score:.4f}\t{word}")


def _status(client: BertClient, arguments: argparse.Namespace) -> None:
    found = client.status()
    print(json.dumps(found, indent=2) if arguments.json else status.render(found))
    if not found["healthy"]:
        sys.exit(1)

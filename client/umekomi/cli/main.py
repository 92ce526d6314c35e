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
    "encode-chunks": "each text cut at sentence ends into chunks, with the span and the vector of each",
    "encode-sparse": "a SPLADE model's sparse vector for each text",
    "similarity": "the cosine of each text with every text, or with its --pair-column",
    "tokenize": "the words, morphemes and tokens of each text",
    "classify": "the label and the scores of each text",
    "tag": "the entities in each text",
}
_SIMILARITY_OPTIONS = set(options_of("encode")) - {"normalize", "dtype"}


def main() -> None:
    arguments = _parser().parse_args(with_number_lists_last(sys.argv[1:]))
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with BertClient(arguments.server, model=arguments.model) as client:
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
        subparser = commands.add_parser(name, help=summary, description=summary)
        subparser.add_argument("--server", metavar="ADDRESS", help="by default $UMEKOMI_SERVER, else localhost:5550")
        subparser.add_argument("--model", metavar="NAME", help="one of the served models; by default the first")
        return subparser

    for name, summary in _FILE_COMMANDS.items():
        subparser = command(name, summary)
        subparser.add_argument("file", help="text, CSV, TSV, JSON, xlsx or Parquet, also as .gz; - is standard input")
        subparser.add_argument(
            "-o",
            "--output",
            type=Path,
            help=".npy, .jsonl, .parquet or, unless for vectors, .csv; by default JSON Lines are printed",
        )
        subparser.add_argument("--overwrite", action="store_true", help="replace an output that exists")
        subparser.add_argument("--column", help="the column of texts")
        subparser.add_argument("--pair-column", help="the column of the second text of each pair")
        subparser.add_argument("--id-column", help="a column to copy to the output")
        subparser.add_argument("--no-progress", action="store_true", help="show no progress bar")
        Layout.add_flags(subparser)
        add_option_flags(subparser, _SIMILARITY_OPTIONS if name == "similarity" else options_of(jobs.method_of(name)))
        subparser.set_defaults(run=jobs.run)

    subparser = command("neighbors", "the nearest words, or an analogy, from a server of word vectors")
    subparser.add_argument("positive", nargs="+", metavar="WORD")
    subparser.add_argument("--negative", nargs="+", default=[], metavar="WORD", help="words to subtract")
    add_option_flags(subparser, ("top", "measure"))
    subparser.set_defaults(run=_neighbors)

    subparser = command("status", "models, users, workers, queues, throughput, latency and the bottleneck")
    subparser.add_argument("--json", action="store_true")
    subparser.set_defaults(run=_status)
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

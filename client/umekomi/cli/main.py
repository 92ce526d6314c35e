"""The commands and their flags."""

from __future__ import annotations

import argparse
import json
import os
import signal
import sys
from pathlib import Path
from typing import Any

from umekomi import BertClient, UmekomiError, __version__
from umekomi.cli import duplicates, evaluate, jobs, search, status
from umekomi.cli.asking import CHUNK_OPTIONS, POOLING_OPTIONS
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
_FORMATS = "text, CSV, TSV, JSON, xlsx or Parquet, also as .gz; - is standard input"
_COLUMNS = {
    "column": "the column of texts",
    "pair-column": "the column of the second text of each pair",
    "id-column": "a column to copy to the output",
    "query-column": "the column of queries",
    "query-id-column": "a column of the queries' file to copy to the output",
    "document-column": "the column of the document that answers each query",
    "score-column": "the column of each pair's score",
    "label-column": "the column of each text's label",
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
        advice = "; with --output, the same command goes on from here" if arguments.command in _FILE_COMMANDS else ""
        print(f"umekomi: interrupted{advice}", file=sys.stderr)
        sys.exit(130)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="umekomi", description="The client of a umekomi server.")
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str, **model: Any) -> argparse.ArgumentParser:
        subparser = commands.add_parser(name, help=summary, description=summary)
        subparser.add_argument("--server", metavar="ADDRESS", help="by default $UMEKOMI_SERVER, else localhost:5550")
        model = {"help": "one of the served models; by default the first"} | model
        subparser.add_argument("--model", metavar="NAME", **model)
        return subparser

    for name, summary in _FILE_COMMANDS.items():
        _add_job(command(name, summary), name)
    _add_search(command("search", "each query's best matches among a file's texts, or among the vectors of them"))
    _add_duplicates(command("duplicates", "the rows of a file that are nearly the same"))
    several = {"action": "append", "dest": "models", "help": "a served model; repeat it to compare several"}
    _add_evaluate(command("evaluate", "how well models, layers and poolings do on your own data", **several))

    subparser = command("neighbors", "the nearest words, or an analogy, from a server of word vectors")
    subparser.add_argument("positive", nargs="+", metavar="WORD")
    subparser.add_argument("--negative", nargs="+", default=[], metavar="WORD", help="words to subtract")
    add_option_flags(subparser, ("top", "measure"))
    subparser.set_defaults(run=_neighbors)

    subparser = command("status", "models, users, workers, queues, throughput, latency and the bottleneck")
    subparser.add_argument("--json", action="store_true")
    subparser.set_defaults(run=_status)
    return parser


def _add_job(parser: argparse.ArgumentParser, name: str) -> None:
    parser.add_argument("file", help=_FORMATS)
    _add_output(parser, ".npy, .jsonl, .parquet or, unless for vectors, .csv")
    _add_columns(parser, "column", "pair-column", "id-column")
    if name in jobs.VECTOR_COMMANDS:
        reuse = "an earlier Parquet output, whose vectors are kept for the texts that are still the same"
        parser.add_argument("--reuse", type=Path, metavar="OLD", help=reuse)
    add_option_flags(parser, _SIMILARITY_OPTIONS if name == "similarity" else options_of(jobs.method_of(name)))
    parser.set_defaults(run=jobs.run)


def _add_search(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("queries", nargs="?", help=_FORMATS)
    parser.add_argument("--query", metavar="TEXT", help="one query, in place of a file")
    corpus = "a file of texts, or the Parquet that encode, encode-chunks or a corpus job wrote"
    parser.add_argument("--in", dest="corpus", required=True, help=corpus)
    parser.add_argument("--texts", metavar="FILE", help="for a corpus of vectors, the file that was encoded")
    _add_output(parser, ".csv, .jsonl or .parquet")
    _add_columns(parser, "column", "id-column", "query-column", "query-id-column")
    _add_ranking(parser)
    parser.set_defaults(run=search.run)


def _add_duplicates(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", help="a file of texts, or the Parquet that encode or a corpus job wrote")
    parser.add_argument("--threshold", type=float, default=0.95, help="the least cosine of a pair; default 0.95")
    parser.add_argument("--groups", action="store_true", help="give each row's group, in place of the pairs")
    _add_output(parser, ".csv, .jsonl or .parquet")
    _add_columns(parser, "column", "id-column")
    add_option_flags(parser, _SIMILARITY_OPTIONS)
    parser.set_defaults(run=duplicates.run)


def _add_evaluate(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", help="pairs with scores, queries with their documents, or texts with labels")
    parser.add_argument("--sweep", action="store_true", help="try every layer, with each strategy")
    parser.add_argument("--json", action="store_true", help="print JSON in place of a table")
    parser.add_argument("--in", dest="corpus", help="a file of more documents to search, beside those of the queries")
    parser.add_argument("--no-chunks", action="store_true", help="give each document one vector")
    _add_columns(parser, "column", "pair-column", "score-column", "label-column", "query-column", "document-column")
    _add_ranking(parser)
    parser.set_defaults(run=evaluate.run, model=None)


def _add_output(parser: argparse.ArgumentParser, suffixes: str) -> None:
    parser.add_argument("-o", "--output", type=Path, help=f"{suffixes}; by default JSON Lines are printed")
    parser.add_argument("--overwrite", action="store_true", help="replace an output that exists")


def _add_columns(parser: argparse.ArgumentParser, *flags: str) -> None:
    for flag in flags:
        parser.add_argument(f"--{flag}", help=_COLUMNS[flag])
    parser.add_argument("--no-progress", action="store_true", help="show no progress bar")
    Layout.add_flags(parser)


def _add_ranking(parser: argparse.ArgumentParser) -> None:
    count: dict[str, Any] = {"type": _positive, "metavar": "N"}
    parser.add_argument("--top", dest="top_matches", default=10, help="matches for each query; default 10", **count)
    parser.add_argument("--rerank", metavar="MODEL", help="a served cross-encoder, which orders the best matches")
    parser.add_argument("--candidates", default=50, help="how many of them it reads; default 50", **count)
    for kind in ("query", "document"):
        parser.add_argument(f"--{kind}-prompt", metavar="TEXT", help=f"by default the model's own for a {kind}")
    add_option_flags(parser, (*POOLING_OPTIONS, *CHUNK_OPTIONS))


def _positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def _neighbors(client: BertClient, arguments: argparse.Namespace) -> None:
    found = client.neighbors(arguments.positive, arguments.negative, **given_options(arguments))
    for word, score in found:
        print(f"{score:.4f}\t{word}")


def _status(client: BertClient, arguments: argparse.Namespace) -> None:
    found = client.status()
    print(json.dumps(found, indent=2) if arguments.json else status.render(found))
    if not found["healthy"]:
        sys.exit(1)

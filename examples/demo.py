"""Starts a server with the flags of `umekomi-server serve`, compares a few sentences, and stops it."""

import argparse
import sys

from umekomi import BertClient, UmekomiError
from umekomi_server import Server
from umekomi_server.cli.settings_flags import add_serve_flags, configuration_source

SENTENCES = [
    "猫がソファの上で眠っている。",
    "ネコが長椅子で昼寝をしています。",
    "明日の東京は雨になるでしょう。",
    "都内では傘が必要になりそうだ。",
]

parser = argparse.ArgumentParser(prog="scripts/demo", description=__doc__)
add_serve_flags(parser)
try:
    flags, variables, config = configuration_source(parser.parse_args())
    with Server(config=config, **variables | flags) as server, BertClient(server.address) as bert:
        print("{model}: segmenter {segmenter}, {device}, {precision}\n".format(**bert.status()))
        print(" | ".join(bert.tokenize(SENTENCES[0]).words), end="\n\n")
        for sentence, row in zip(SENTENCES, bert.similarity(SENTENCES)):
            print(*(f"{cosine:5.2f}" for cosine in row), "", sentence)
except UmekomiError as error:
    sys.exit(f"demo: {error}")

"""Put on a server's PYTHONPATH, this gives its workers faults that real inputs can't be relied on to cause."""

import os
import sys
import time


def before(owner, name, act):
    original = getattr(owner, name)

    def wrapped(self, first, *rest):
        act(first)
        return original(self, first, *rest)

    setattr(owner, name, wrapped)


def in_tokenizer(texts):
    if "毒" in str(texts):
        os._exit(1)
    if "罠" in str(texts):
        raise KeyError(str(texts))


def in_model(tokens):
    ids = set((tokens & ((1 << 26) - 1)).tolist())
    if int(os.environ["SABOTAGE_DIE"]) in ids:
        os._exit(1)
    if int(os.environ["SABOTAGE_HANG"]) in ids:
        time.sleep(600)
    if len(tokens) > 600:
        raise sys.modules["torch"].OutOfMemoryError


if "umekomi_server.processes.tokenizer_worker" in sys.orig_argv:
    from umekomi_server.text.tokenizer import Tokenizer

    before(Tokenizer, "encode", in_tokenizer)
elif "umekomi_server.processes.model_worker" in sys.orig_argv:
    from umekomi_server.model.batch import PackedBatch

    before(PackedBatch, "__init__", in_model)

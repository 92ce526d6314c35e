import functools
import os
import shutil
from types import SimpleNamespace

import hypothesis
import numpy as np
import pytest
import torch
import transformers

from support import checkpoints, reference
from support.processes import STAND_IN
from umekomi_server import Embedder, Server

hypothesis.settings.register_profile("quick", derandomize=True, deadline=None, max_examples=60, database=None)
hypothesis.settings.load_profile("quick")
transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()
# Tests run side by side, and threads that spin while they wait for each other would take the cores.
os.environ["OMP_WAIT_POLICY"] = "PASSIVE"
torch.set_num_threads(1)
for name in [name for name in os.environ if name.startswith("UMEKOMI_") and name != "UMEKOMI_DATA"]:
    del os.environ[name]


@pytest.fixture(scope="session")
def jumanpp():
    return "jumanpp" if shutil.which("jumanpp") else STAND_IN


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A model like Tohoku's v3, and what transformers makes of a text with it."""
    folder = tmp_path_factory.mktemp("tiny")
    model = checkpoints.bert_folder(folder, max_position_embeddings=64)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)

    @functools.cache
    def output(text):
        return reference.outputs(model, tokenizer(text)["input_ids"])

    def expected(texts, layers=(-2,), strategy="REDUCE_MEAN"):
        return np.vstack([reference.pooled(output(text), layers, strategy) for text in texts])

    return SimpleNamespace(folder=folder, model=model, tokenizer=tokenizer, output=output, expected=expected)


@pytest.fixture(scope="session")
def embedder(tiny):
    with Embedder(tiny.folder, precision="float32") as embedder:
        yield embedder


@pytest.fixture(scope="session")
def server(tiny):
    """Shared, so no test may harm it."""
    with Server(tiny.folder, precision="float32") as server:
        yield server


@pytest.fixture
def client(server):
    with server.client() as client:
        yield client


@pytest.fixture(scope="session")
def team_models(tmp_path_factory):
    """A model of each kind, by the name to serve it under. The embedder has Ruri's prompts, and isn't first."""
    folder, classifier = tmp_path_factory.mktemp("team"), transformers.BertForSequenceClassification
    changes = {
        "label": {"model_class": classifier, "id2label": {0: "良い", 1: "<b>普通</b>", 2: "悪い"}},
        "rank": {"model_class": classifier, "num_labels": 1, "seed": 1},
        "team/embed": {},
        "splade": {"model_class": transformers.BertForMaskedLM},
        "tag": {"model_class": transformers.BertForTokenClassification, "id2label": {0: "O", 1: "B-名"}},
    }
    folders = {name: folder / name.replace("team/embed", "ruri-base") for name in changes}
    for name in changes:
        checkpoints.bert_folder(folders[name], max_position_embeddings=64, **changes[name])
    return folders


@pytest.fixture(scope="session")
def team(team_models):
    served = [f"{name}={folder}" for name, folder in team_models.items()]
    with Server(served, precision="float32", http_port=0, tokenizers=1) as server:
        yield server

"""What users stored with release 0.1.0 still opens.

That release itself wrote the files under support/release-0.1.0, and gave the results in expected.json. The weights are
kept as JSON, and the key protects nothing.
"""

import json
import shutil
from pathlib import Path

import httpx
import pytest
import safetensors.torch
import torch

from umekomi import BertClient
from umekomi_server import Embedder, Server

STORED = Path(__file__).parent / "support/release-0.1.0"
EXPECTED = json.loads((STORED / "expected.json").read_bytes())


def test_a_trained_folder_gives_the_same_scores_and_fingerprint(tmp_path):
    folder = shutil.copytree(STORED / "classifier", tmp_path / "classifier")
    weights = json.loads((STORED / "classifier-weights.json").read_bytes())
    safetensors.torch.save_file(
        {name: torch.tensor(values) for name, values in weights.items()}, folder / "model.safetensors"
    )
    with Embedder(folder, precision="float32") as embedder:
        assert embedder.fingerprint == EXPECTED["fingerprint"]
        for text, scores in EXPECTED["scores"].items():
            assert embedder.classify(text).scores == pytest.approx(scores, abs=1e-5)


def test_a_key_file_still_lets_in_the_strings_that_users_copied(tiny, tmp_path):
    key_file = Path(shutil.copy(STORED / "key", tmp_path))
    key_file.chmod(0o600)
    with Server(tiny.folder, auth=True, key_file=key_file, http_port=0) as server:
        port = server.address.rpartition(":")[2]
        with BertClient(EXPECTED["connection_string"].replace(":5550", f":{port}")) as client:
            assert client.status()["healthy"]
        headers = {"Authorization": f"Bearer {EXPECTED['bearer_key']}"}
        assert httpx.get(f"{server.http_url}/api/status", headers=headers).status_code == 200
    assert key_file.read_bytes() == (STORED / "key").read_bytes()

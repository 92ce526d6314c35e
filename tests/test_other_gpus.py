"""GPUs on which Triton is slow or missing, and those that torch can't use. The CPU stands in where there is none."""

import time

import pytest
import torch

from support import architectures, reference
from support.corpus import LONG, SENTENCES
from support.float16 import EmulatedOps
from umekomi import SetupError
from umekomi_server import Embedder
from umekomi_server.model.devices import DEVICES
from umekomi_server.model.devices.base import Device
from umekomi_server.model.devices.cuda import device as cuda
from umekomi_server.model.devices.cuda.half import HalfOps
from umekomi_server.model.devices.ops import Activation
from umekomi_server.model.precision import Precision


class WithoutTriton(Device):
    def __init__(self, name):
        super().__init__("cuda:0" if torch.cuda.is_available() else "cpu")

    def fast_precisions(self, asked, architecture):
        return [Precision.FLOAT16]

    def ops(self, precision):
        raise RuntimeError("Failed to find C compiler")

    def rival_ops(self, precision):
        return HalfOps(self.torch_device)


@pytest.fixture
def without_triton(monkeypatch):
    monkeypatch.setitem(DEVICES, "cpu", f"{__name__}:WithoutTriton")


@pytest.mark.parametrize("split_layers", [0, 1])
@pytest.mark.parametrize("name", architectures.ARCHITECTURES)
def test_without_triton_each_architecture_still_runs_in_float16(
    tmp_path, monkeypatch, without_triton, name, split_layers
):
    monkeypatch.setattr(
        "umekomi_server.model.checkpoint.CheckpointModel._split_layer_counts", lambda *_: [split_layers]
    )
    model, texts = architectures.save(tmp_path, name, num_hidden_layers=2), [*SENTENCES[:5], LONG[:140], ""]
    with Embedder(tmp_path, device="cpu") as embedder:
        assert embedder.status()["precision"].startswith("float16 (torch")
        outputs = [reference.outputs(model, result.ids) for result in embedder.tokenize(texts)]
        got = embedder.encode(texts, pooling_layer=[-1, 0], pooling_strategy="NONE")
    reference.assert_accurate(got, [reference.pooled(output, [-1, 0], "NONE") for output in outputs], "float16")


@pytest.mark.parametrize(("slow", "chosen"), [(EmulatedOps, "float16 (torch)"), (HalfOps, "float16 (emulated)")])
def test_of_two_accurate_paths_the_faster_is_taken(tiny, monkeypatch, without_triton, slow, chosen):
    """The slow one moves the clock on by an hour in each layer."""
    lost, clock, linear = [0], time.perf_counter, slow.linear

    def slow_linear(self, weight, bias, activation=Activation.NONE):
        apply = linear(self, weight, bias, activation)
        return lambda x: lost.append(3600) or apply(x)

    monkeypatch.setattr(slow, "linear", slow_linear)
    monkeypatch.setattr(WithoutTriton, "__init__", lambda self, name: Device.__init__(self, "cpu"))
    monkeypatch.setattr(WithoutTriton, "ops", lambda self, precision: EmulatedOps(self.torch_device))
    monkeypatch.setattr("time.perf_counter", lambda: clock() + sum(lost))
    with Embedder(tiny.folder, device="cpu") as embedder:
        assert embedder.status()["precision"] == chosen


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine on which torch can use no GPU")
def test_a_gpu_that_torch_cannot_use_stops_the_start_with_the_remedy(tiny, tmp_path, monkeypatch):
    (tmp_path / "nvidia0").touch()
    monkeypatch.setattr(cuda, "DEVICE_FILES", tmp_path)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    with pytest.raises(SetupError, match=r"can't use the GPU cuda:0 .*(update NVIDIA's driver|for CUDA).*--device cpu"):
        Embedder(tiny.folder)
    with Embedder(tiny.folder, device="cpu") as embedder:
        assert embedder.status()["device"] == "cpu"
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with Embedder(tiny.folder) as embedder:
        assert embedder.status()["device"] == "cpu"

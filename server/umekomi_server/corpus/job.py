"""A corpus job: its stages, sized to the cluster."""

from __future__ import annotations

import dataclasses
import hashlib
import os
import re
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import ray

from umekomi.files.layout import Layout
from umekomi.files.record import Record
from umekomi_server.corpus import reading
from umekomi_server.corpus.local import connected
from umekomi_server.corpus.output import OutputFolder
from umekomi_server.corpus.reading import TASK_CPUS
from umekomi_server.corpus.stages import Embed, JobSetup, Loaded, Tokenize
from umekomi_server.processes.machine import MODEL_WORKER_ENVIRONMENT, WORKER_ENVIRONMENT
from umekomi_server.settings import DEFAULT_MODEL, ModelSettings
from umekomi_shared.errors import InputError, ModelChangedError, ServerError, SetupError, UmekomiError
from umekomi_shared.options import Options

Location = str | os.PathLike[str]


def embed_corpus(
    files: Location | Sequence[Location],
    output: Location,
    *,
    model: Location = DEFAULT_MODEL,
    column: str | None = None,
    id_column: str | None = None,
    options: dict[str, Any] | None = None,
    address: str | None = None,
    tokenizers: int | None = None,
    **settings: Any,
) -> str:
    """Write each text's id and vector as Parquet into the folder `output`, then _SUCCESS, and return the fingerprint.

    A job that was stopped goes on where it was. `options` are those of `encode`. `settings` are those of
    `Embedder`, and the flags for reading a file, such as `format` and `encoding`.
    """
    layout = Layout(
        **{field.name: settings.pop(field.name) for field in dataclasses.fields(Layout) if field.name in settings}
    )
    paths = list(map(_absolute, [files] if isinstance(files, (str, os.PathLike)) else files))
    target, checked = _absolute(output), Options.checked("encode", options or {})
    chosen = ModelSettings(_absolute(model) if os.path.exists(model) else str(model), **settings)
    if chosen.device not in ("auto", "cpu"):
        raise SetupError("Ray hands out the GPUs, so the device must be auto or cpu")
    corpus, folder = reading.Corpus(paths, layout, column, id_column), OutputFolder(target)
    print(corpus.description, file=sys.stderr)
    job = hashlib.sha256(corpus.identity.encode() + checked.packed).hexdigest()
    with folder.claimed(job), connected(address):
        try:
            setup, stages = _load(JobSetup(chosen, checked.packed, corpus.column, corpus.kept), tokenizers)
            assert setup.first_model
            fingerprint = setup.first_model.fingerprint
            starts, ends = done = folder.begin(job, fingerprint)
            if len(starts):
                print(f"going on after {(ends - starts).sum():,} rows", file=sys.stderr)
            _run(corpus.dataset(done), setup, stages, target, Record(chosen.model, fingerprint, checked))
        except ray.exceptions.RayError as error:
            raise _own_error(error) from error
        finally:
            # Tasks read at different times, and again after a fault, so the rows may be of two versions.
            if changed := corpus.changed_file():
                folder.remove_vectors()
                raise InputError(f"{changed} changed during the job, so no output was kept; run the job again")
        folder.mark_success(fingerprint)
    return fingerprint


class _Pool(NamedTuple):
    stage: Any
    size: int
    needs: dict[str, Any]  # of each actor


def _load(setup: JobSetup, tokenizers: int | None) -> tuple[JobSetup, list[_Pool]]:
    """Size the stages to the cluster, and load each once."""
    resources = ray.cluster_resources()
    gpus = int(resources.get("GPU", 0)) if setup.settings.device == "auto" else 0
    models = gpus or sum(node["Alive"] and "CPU" in node["Resources"] for node in ray.nodes())
    tokenizers = tokenizers or (max(1, min(int(resources["CPU"]) - 2 * gpus, 40 * gpus)) if gpus else models)
    on_cpu = {"num_cpus": 0.5, "runtime_env": {"env_vars": WORKER_ENVIRONMENT}}
    on_device = {
        "num_cpus": TASK_CPUS,
        "num_gpus": int(gpus > 0),
        "runtime_env": {"env_vars": MODEL_WORKER_ENVIRONMENT},
    }
    setup = dataclasses.replace(setup, first_tokenizer=_load_once(Tokenize, setup, on_cpu))
    setup = dataclasses.replace(setup, first_model=_load_once(Embed, setup, on_device))
    return setup, [_Pool(Tokenize, tokenizers, on_cpu), _Pool(Embed, models, on_device)]


def _run(dataset: Any, setup: JobSetup, pools: list[_Pool], target: str, record: Record) -> None:
    def write(table: Any) -> dict[str, list[int]]:
        OutputFolder(target).write(table, record)
        return {"rows": [len(table)]}

    has_gpus = pools[-1].needs["num_gpus"]
    # Ray hands out and retries whole blocks. They are kept small, as vectors are fifty times the size of their text.
    dataset = dataset.repartition(target_num_rows_per_block=32_768 if has_gpus else 1024)
    for stage, size, needs in pools:
        dataset = dataset.map_batches(
            stage,
            fn_constructor_args=[setup],
            batch_size=8192 if has_gpus and stage is Embed else 512,
            batch_format="pyarrow",
            compute=ray.data.ActorPoolStrategy(size=size),
            **needs,
        )
    dataset.map_batches(write, batch_size=None, batch_format="pyarrow", num_cpus=TASK_CPUS).materialize()


def _load_once(stage: Any, setup: JobSetup, needs: dict[str, Any]) -> Loaded:
    """Load a stage in one task. This also finds a fault in the set-up before the job starts."""
    return ray.get(ray.remote(max_calls=1, **needs)(lambda: stage(setup).loaded).remote())


def _own_error(error: BaseException) -> UmekomiError:
    """Find our own error inside the errors that Ray has wrapped around it."""
    message = str(error)
    for name, kind in ((kind.__name__, kind) for kind in (InputError, SetupError, ModelChangedError)):
        if found := re.findall(rf"errors\.{name}: (.*)", message):
            return kind(found[-1])
    return ServerError(f"the Ray job failed: {message}")


def _absolute(location: Location) -> str:
    return str(location) if "://" in str(location) else os.path.abspath(os.path.expanduser(location))

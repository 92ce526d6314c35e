"""Which worker gets which batch. The pools have no I/O, so the tests play the workers and the clock."""

import itertools

import pytest

from umekomi import InputError
from umekomi_server.model.devices.pace import Pace
from umekomi_server.outputs import planner
from umekomi_server.processes.messages import Computed, TaskError, Tokenized
from umekomi_server.processes.supervisor import Role, Worker, WorkerState
from umekomi_server.serving.admission import Admission
from umekomi_server.serving.model_pool import ModelPool
from umekomi_server.serving.pending import PendingChunk
from umekomi_server.serving.scheduler import Scheduler
from umekomi_server.serving.stats import Stats
from umekomi_server.serving.tokenizer_pool import TokenizerPool
from umekomi_server.spec.model_spec import ModelSpec
from umekomi_server.spec.tokens import Piece, TokenizedChunk
from umekomi_shared.options import Options

PLAN_OF = planner(ModelSpec(num_layers=4, hidden_size=8, max_length=512))
PACE = Pace(batch_seconds=0.1, first_batch_tokens=400, max_batch_tokens=8000)
SMALL, BULK, LONG = 50, 9000, 100_000  # bytes of text
IDS = itertools.count()


@pytest.fixture
def scheduler():
    return Scheduler()


def add_chunk(scheduler, size, layer=-1, arrived_at=0.0):
    options = Options.checked("encode", {"pooling_layer": layer}).packed
    chunk = PendingChunk(b"client", next(IDS), f"caller {next(IDS)}", options, 1, PLAN_OF(options), arrived_at)
    scheduler.add(chunk, bytes(size))
    return chunk


def add_pieces(scheduler, count, tokens=100, **chunk_settings):
    chunk = add_chunk(scheduler, BULK, **chunk_settings)
    (task,) = scheduler.take_texts(1, small=False)
    scheduler.tokenized(task, [Piece(bytes(4 * tokens), at) for at in range(count)], b"", 0)
    return chunk


def tokenizers(scheduler, count, admission=None):
    pool = TokenizerPool(scheduler, admission or Admission(1 << 30), Stats())
    for _ in range(count):
        pool.add(Worker(Role.TOKENIZER, WorkerState.READY))
    return pool


def models(scheduler, *paces):
    pool = ModelPool(scheduler, Stats())
    for pace in paces:
        pool.add(worker := Worker(Role.MODEL, WorkerState.READY))
        pool.on_ready(worker, pace)
    return pool


def sizes_sent(pool, now=0.0):
    """For each tokenizer that gets a batch, the sizes of its chunks."""
    batches = pool.dispatch(1024, now)
    return {pool.workers.index(worker): [len(task.texts) for task in batch.tasks] for worker, batch in batches}


def test_the_first_tokenizer_is_kept_for_small_chunks(scheduler):
    pool = tokenizers(scheduler, 3)
    for _ in range(5):
        add_chunk(scheduler, BULK)
    assert sizes_sent(pool) == {1: [BULK], 2: [BULK]}
    add_chunk(scheduler, SMALL)
    assert sizes_sent(pool) == {0: [SMALL]}


def test_a_lone_tokenizer_puts_small_chunks_first(scheduler):
    add_chunk(scheduler, BULK)
    add_chunk(scheduler, SMALL)
    assert sizes_sent(tokenizers(scheduler, 1)) == {0: [SMALL]}


@pytest.mark.parametrize(("size", "sent"), [(BULK, {0: [BULK]}), (LONG, {})])
def test_while_long_texts_hold_the_others_the_first_takes_bulk_work_but_no_long_text(scheduler, size, sent):
    pool = tokenizers(scheduler, 2)
    add_chunk(scheduler, LONG)
    assert sizes_sent(pool) == {1: [LONG]}
    add_chunk(scheduler, size)
    assert sizes_sent(pool) == sent


def test_small_chunks_gather_behind_a_quick_tokenizer_but_not_behind_a_slow_one(scheduler):
    pool, sent = tokenizers(scheduler, 4), []
    for now in (0, 0, 0.001, 0.001, 0.01):
        add_chunk(scheduler, SMALL)
        sent.append(sizes_sent(pool, now))
    assert sent == [{0: [SMALL]}, {1: [SMALL]}, {}, {}, {2: [SMALL] * 3}]


def test_a_tokenizers_result_gives_the_chunk_its_real_size_and_an_error_fails_its_chunk_alone(scheduler):
    admission = Admission(1 << 30)
    pool, good, bad = tokenizers(scheduler, 1, admission), add_chunk(scheduler, 2000), add_chunk(scheduler, 2000)
    ((worker, _),) = pool.dispatch(1024, 0)
    result = TokenizedChunk(
        [Piece(bytes(4 * 500), 0)], b"", row_count=10, token_count=500, unknown_count=0, window_count=10
    )
    pool.on_result(worker, Tokenized([result, None], [TaskError(1, InputError("is bad", 3).pack())], 0), 1)
    assert scheduler.take_finished() == [bad] and str(bad.error) == "texts[3] is bad"
    assert good.held_bytes == 4 * 500 + 10 * 8 * 4 + 1024 and scheduler.unfinished_tokens == 500


def test_each_worker_gets_its_first_batch_before_any_gets_a_second(scheduler):
    pool = models(scheduler, PACE._replace(batches_in_flight=2), PACE, PACE._replace(batches_in_flight=2))
    add_pieces(scheduler, 100)
    assert [pool.workers.index(worker) for worker, _ in pool.dispatch(0)] == [0, 1, 2, 0, 2]
    assert not pool.dispatch(0)


@pytest.mark.parametrize(("layer", "speedup"), [(-1, 1), (0, 4)])
@pytest.mark.parametrize(("rate", "expected"), [(20_000, 2000), (1_000_000, 8000), (100, 100)])
def test_batches_grow_or_shrink_to_the_devices_time_as_if_all_layers_ran(scheduler, layer, speedup, rate, expected):
    pool, now = models(scheduler, PACE), 0.0
    add_pieces(scheduler, 20_000, tokens=50, layer=layer)
    for _ in range(60):
        ((worker, batch),) = pool.dispatch(now)
        now += 50 * len(batch.tasks) / (rate * speedup)
        pool.on_result(worker, Computed([b""] * len(batch.tasks), []), now)
    assert pool.batch_tokens(worker) == pytest.approx(expected, rel=0.01)
    assert pool.piece_tokens == pytest.approx(min(1024, expected / 2), rel=0.01)


@pytest.mark.parametrize(("now", "pieces"), [(129, 4), (131, 8)])
def test_batches_are_half_as_large_for_thirty_seconds_after_a_small_request(scheduler, now, pieces):
    add_pieces(scheduler, 100)
    add_chunk(scheduler, SMALL, arrived_at=100)
    ((_, batch),) = models(scheduler, PACE).dispatch(now)
    assert len(batch.tasks) == pieces


def test_a_late_workers_batch_goes_to_another_and_the_first_answer_counts(scheduler):
    pool, chunk = models(scheduler, PACE, PACE), add_pieces(scheduler, 1)
    ((slow, _),) = pool.dispatch(0)
    pool.requeue_late_batches(1.9)
    assert not pool.dispatch(1.9)
    pool.requeue_late_batches(2.2)
    ((quick, _),) = pool.dispatch(2.2)
    pool.on_result(quick, Computed([b"first"], []), 2.3)
    pool.on_result(slow, Computed([b"second"], []), 2.4)
    assert quick is not slow and scheduler.take_finished() == [chunk] and chunk.frames == [b"first"]


def test_a_long_text_is_given_more_time_before_its_worker_counts_as_stuck(scheduler):
    pool = tokenizers(scheduler, 1)
    add_chunk(scheduler, 600_000)
    ((worker, _),) = pool.dispatch(1024, 0)
    assert pool.stuck_workers(89, stuck_seconds=30) == []
    assert pool.stuck_workers(91, stuck_seconds=30) == [(worker, 91)]


def test_after_a_crash_each_task_runs_alone_and_a_text_that_kills_two_workers_fails(scheduler):
    pool, chunk = models(scheduler, PACE), add_pieces(scheduler, 2)
    ((worker, batch),) = pool.dispatch(0)
    assert (len(batch.tasks), batch.reports_progress) == (2, False)
    pool.on_death(worker)
    for _ in range(2):
        ((worker, batch),) = pool.dispatch(0)
        assert (len(batch.tasks), batch.reports_progress) == (1, True)
        pool.on_progress(worker, 0, 0)
        pool.on_death(worker)
    assert scheduler.take_finished() == [chunk]
    assert str(chunk.error) == "texts[0] made a model worker crash or hang, twice"

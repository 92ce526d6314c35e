"""What the server takes in, and what it turns away."""

import itertools

from hypothesis import given
from hypothesis import strategies as st

from umekomi_server.serving.admission import Admission
from umekomi_server.serving.pending import PendingChunk

MIB = 1 << 20
CAPACITY = 120 * MIB  # Bulk work has 90 MiB of it, and tiny chunks 30.
IDS = itertools.count()


def offer(admission, caller, size):
    chunk = PendingChunk(b"client", next(IDS), caller, b"", 1, None, 0.0)
    return chunk if admission.admit(chunk, size) else None


def fill(admission, caller, size=MIB - 1024):
    """With the 1,024 bytes that every chunk is counted beside its own, each takes one MiB."""
    return list(iter(lambda: offer(admission, caller, size), None))


def test_one_caller_gets_a_third_of_the_room_and_busy_callers_together_two_thirds():
    admission = Admission(CAPACITY)
    assert [len(fill(admission, caller)) for caller in "abcd"] == [30, 30, 1, 1]


def test_a_callers_first_chunk_gets_in_however_large_until_the_room_is_full():
    admission = Admission(CAPACITY)
    fill(admission, "busy")
    assert offer(admission, "newcomer", 500 * MIB)
    assert not offer(admission, "too late", MIB)


def test_bulk_work_never_shuts_out_a_sentence_even_of_the_same_caller():
    admission = Admission(CAPACITY)
    for caller in range(200):
        fill(admission, str(caller))
    assert not offer(admission, "newcomer", MIB)
    assert offer(admission, "newcomer", 3000) and offer(admission, "0", 3000)


def test_a_reply_counts_until_it_is_sent_and_a_real_size_replaces_the_estimate():
    admission = Admission(CAPACITY)
    first, second, *_ = fill(admission, "a")
    admission.close(first)
    assert first.id not in admission.open_chunks[b"client"] and not fill(admission, "a")
    admission.release(first)
    assert len(fill(admission, "a")) == 1
    admission.resize(second, 0)
    assert admission.held_bytes == 29 * MIB + 1024


@given(st.lists(st.tuples(st.sampled_from("abc"), st.integers(0, 40 * MIB), st.none() | st.integers(0, MIB))))
def test_nothing_is_held_once_every_chunk_is_released(offers):
    admission, admitted = Admission(CAPACITY), []
    for caller, estimate, real_size in offers:
        if chunk := offer(admission, caller, estimate):
            admitted.append(chunk)
            if real_size is not None:
                admission.resize(chunk, real_size)
    for chunk in admitted:
        admission.close(chunk)
        admission.release(chunk)
        admission.release(chunk)  # as happens to a large reply that its client is slow to read
    assert (admission.held_bytes, admission.open_chunks) == (0, {})


def test_a_user_with_a_key_gets_no_more_room_by_opening_more_connections():
    admission = Admission(CAPACITY)
    chunks = [PendingChunk(b"%d" % at, 1, f"caller {at}", b"", 1, None, 0.0, "tanaka") for at in range(100)]
    assert sum(admission.admit(chunk, MIB - 1024) for chunk in chunks) == 30

"""The decoder, on real sockets that deliver frames in pieces, cut short, or too large."""

import os
import socket
import struct
import threading
import typing

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from nbkit.group.codec.pickler import ValuePickler
from nbkit.group.protocol import messages, wire
from nbkit.group.protocol.jobs import Push
from nbkit.group.protocol.messages import Answer, Text, Work
from nbkit.group.protocol.wire import BadFrame, Channel, encode
from tests.group.conftest import eventually


def push(sizes):
    return Work(1, Push(ValuePickler().pack([torch.arange(size) for size in sizes]), ["x"], [[]]), [])


def plain(message):
    return (
        [tensor.tolist() for tensor in message.job.payload.load()] if isinstance(message, Work) else message
    )


# Each message, with what must come of it.
samples = st.one_of(
    st.integers(0, 1200).map(lambda length: (Text("stdout", "é" * length),) * 2),  # around the first read
    st.integers().map(lambda number: (messages.InterruptJob(number),) * 2),
    st.lists(st.integers(0, 40), max_size=80).map(lambda sizes: (push(sizes), [[*range(n)] for n in sizes])),
)


def decode(chunks):
    """Every message that the chunks hold, and the error that ends the stream."""
    ours, theirs = socket.socketpair()

    def write():
        with theirs:
            for chunk in chunks:
                theirs.sendall(chunk)

    writer = threading.Thread(target=write)
    writer.start()
    channel, received = Channel(ours), []
    with ours:
        try:
            while True:
                received.append(plain(channel.receive()))
        except (EOFError, BadFrame) as error:
            writer.join()
            assert not channel.transferring
            return received, error


def frame(message):
    return b"".join(encode(message))


@given(st.lists(samples, max_size=5), st.data())
def test_frames_split_anywhere_arrive_whole(samples, data):
    stream = b"".join(frame(message) for message, _ in samples)
    cuts = sorted(data.draw(st.lists(st.integers(0, len(stream)), max_size=20)))
    received, error = decode(stream[a:b] for a, b in zip([0, *cuts], [*cuts, len(stream)], strict=True))
    assert received == [expected for _, expected in samples]
    assert isinstance(error, EOFError)


@given(st.lists(samples, min_size=1, max_size=3), st.data())
def test_a_frame_cut_short_is_never_delivered(samples, data):
    *whole, last = [frame(message) for message, _ in samples]
    received, error = decode([*whole, last[: data.draw(st.integers(0, len(last) - 1))]])
    assert received == [expected for _, expected in samples[:-1]]
    assert isinstance(error, EOFError)


@given(st.integers(wire.LARGEST_FRAME, 2**64 - 1), st.sampled_from([0, 8, 16, 24]))
def test_an_oversized_frame_is_refused_before_it_is_read(size, offset):
    """The offsets are of the pickle's length, the counts of buffers and files, and a buffer's length."""
    head = bytearray(encode(push([3]))[0])
    struct.pack_into("<Q", head, offset, size)
    received, error = decode([frame(Text("stdout", "before")), head])
    assert received == [Text("stdout", "before")]
    assert "exceeds this host's" in str(error)


def test_a_frame_that_is_no_message_is_refused():
    received, error = decode([struct.pack("<QQQ", 5, 0, 0).ljust(512, b"x")])
    assert not received
    assert "could not be read" in str(error)


def test_posting_to_a_peer_that_reads_nothing_returns_and_keeps_the_order():
    ours, theirs = socket.socketpair()
    with ours, theirs:
        writer, reader = Channel(ours), Channel(theirs)
        sent = [Answer(number, bytes(number % 3 * 3_000_000)) for number in range(9)]
        for message in sent:
            writer.post(encode(message))
        assert not writer.transferring
        received = [reader.receive() for _ in range(3)]
        eventually(lambda: writer.transferring)
        eventually(lambda: not writer.transferring)  # as the reader has stalled
        assert received + [reader.receive() for _ in sent[3:]] == sent


def test_the_version_goes_with_the_messages():
    """If this fails, raise VERSION, and then pin the new layout."""
    layout = " ".join(
        f"{kind.__name__}{len(kind.__match_args__)}" for kind in typing.get_args(messages.Message)
    )
    assert (messages.VERSION, layout) == (
        7,
        "Work6 AskStatus1 InterruptJob1 Release1 AskPosition3 RunUntil5 GoOn1 Park1 Query2 Answer2 "
        "Shutdown0 Kill0 KeepOnly2 Done11 StatusReply2 AtPosition2 Reached4 Text2 Display2 Clear1 Frame3 "
        "RankRequest2 Exit2 Start5 Forward2 Attached0 Heartbeat0 BoardUpdate3 LateRows1 Envelope2",
    )


@pytest.mark.parametrize("message", [Text("stdout", "secret"), Answer(1, 123456), messages.Done(1, 123456)])
def test_a_logged_message_leaves_out_the_users_data(message):
    assert "secret" not in repr(message)
    assert "123456" not in repr(message)


@pytest.mark.parametrize("remote", [False, True])
def test_sealed_files_arrive_as_descriptors_or_from_another_host_as_bytes(remote):
    with socket.create_server(("127.0.0.1", 0)) as server:
        pair = (socket.create_connection(server.getsockname()), server.accept()[0]) if remote else None
    ours, theirs = pair or socket.socketpair()
    with ours, theirs:
        sizes = [3_000_000, 5, 0, 2_500_000]
        pieces = encode(push(sizes))
        writer, reader = Channel(ours), Channel(theirs)
        for sent in pieces, encode(Text("stdout", "after")), pieces[:1]:
            writer.post(sent)
        payload = reader.receive().job.payload
        inodes = [
            {os.fstat(file.descriptor).st_ino for file in files}
            for files in (pieces[1:], [r.source for r in payload.regions])
        ]
        assert inodes[0].isdisjoint(inodes[1]) if remote else inodes[0] == inodes[1]
        with pytest.raises(PermissionError):
            os.pwrite(payload.regions[0].source.descriptor, b"x", 0)
        assert all(
            torch.equal(got, torch.arange(size)) for got, size in zip(payload.load(), sizes, strict=True)
        )
        assert reader.receive() == Text("stdout", "after")
        eventually(lambda: not writer._backlog)
        ours.close()  # before the last message's files
        with pytest.raises(EOFError):
            reader.receive()

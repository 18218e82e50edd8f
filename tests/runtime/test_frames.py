import itertools
import os
import random
import struct

import pytest

from devlet.runtime.frames import FRAME_LIMIT, MESSAGE_LIMIT, BadFrame, Message, Parser, framed

SEEDS = range(int(os.environ.get("DEVLET_TEST_EXAMPLES", "150")))


def frame(channel, data):
    return struct.pack(">II", channel, len(data)) + data


def header(length, stream=1, kind=1):
    return struct.pack(">IIBB", length, stream, kind, 0)


def cut(rng, data):
    """Into pieces, of which some are empty."""
    places = sorted(rng.randint(0, len(data)) for _ in range(rng.choice([0, 3, 60])))
    return [data[start:end] for start, end in itertools.pairwise([0, *places, len(data)])]


def some_messages(rng, channel):
    sizes = rng.choices([0, 1, 9, 10, 300, 4085, 4086, 4087, 20_000], k=rng.randrange(6))
    return [Message(channel, rng.getrandbits(32), rng.choice([1, 2, 3]), rng.randbytes(size)) for size in sizes]


def traffic(rng):
    """Each channel's messages, and the bytes of both: cut into frames anywhere, and shuffled together."""
    sent = {channel: some_messages(rng, channel) for channel in (1, 2)}
    parts = {
        channel: cut(rng, b"".join(header(len(m.data), m.stream, m.kind) + m.data for m in messages))
        for channel, messages in sent.items()
    }
    turns = [channel for channel in parts for _ in parts[channel]]
    rng.shuffle(turns)
    return sent, b"".join(frame(channel, parts[channel].pop(0)) for channel in turns)


def parsed(pieces):
    parser = Parser()
    return [message for piece in pieces for message in parser.feed(piece)]


def test_messages_come_whole_and_in_order_however_they_are_split():
    for seed in SEEDS:
        sent, data = traffic(rng := random.Random(seed))
        messages = parsed(cut(rng, data))
        assert {channel: [m for m in messages if m.channel == channel] for channel in sent} == sent, seed
        unfinished = data[: rng.randint(0, len(data))]
        assert parsed(cut(rng, unfinished)) == messages[: len(parsed([unfinished]))], seed


def test_what_is_sent_fits_the_buffer_of_the_runtime_and_reads_back():
    for seed in SEEDS:
        messages = some_messages(rng := random.Random(seed), rng.choice([1, 2]))
        data = rest = b"".join(map(framed, messages))
        assert parsed(cut(rng, data)) == messages, seed
        while rest:
            size = int.from_bytes(rest[4:8], "big")
            assert 0 < size <= 4096, seed
            rest = rest[8 + size :]


def test_largest_message_is_taken_in_one_frame():
    assert FRAME_LIMIT == MESSAGE_LIMIT + 10 == 4 * 2**20 + 10
    data = bytes(MESSAGE_LIMIT)
    assert parsed(cut(random.Random(0), frame(1, header(len(data)) + data))) == [Message(1, 1, 1, data)]


def test_oversized_or_misdirected_is_refused_at_its_header():
    for seed in SEEDS:
        _, data = traffic(rng := random.Random(seed))
        over, channel = rng.choice([1, rng.randrange(1, 2**31)]), rng.choice([1, 2])
        for bad, reason in [
            (struct.pack(">II", channel, FRAME_LIMIT + over), rf"{FRAME_LIMIT + over}\b.*{FRAME_LIMIT}"),
            (
                b"".join(frame(channel, part) for part in cut(rng, header(MESSAGE_LIMIT + over))),
                rf"{MESSAGE_LIMIT + over}\b.*{MESSAGE_LIMIT}",
            ),
            (frame(unknown := rng.choice([0, 3, 2**32 - 1]), b""), f"channel {unknown}"),
        ]:
            with pytest.raises(BadFrame, match=reason):
                parsed(cut(rng, data + bad))


def test_damaged_bytes_are_refused_or_read_alike_however_they_are_split():
    def outcome(pieces):
        try:
            return parsed(pieces)
        except BadFrame as error:
            return str(error)

    kinds = set()
    for seed in SEEDS:
        data = bytearray(traffic(rng := random.Random(seed))[1])
        data[rng.randrange(min(len(data), 40))] ^= 1 << rng.randrange(8)
        whole = outcome([bytes(data)])
        assert whole == outcome(cut(rng, bytes(data))), seed
        kinds.add(type(whole))
    assert kinds == {list, str}

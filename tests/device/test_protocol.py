import os

import pytest

from strop.device.protocol import HEADER, MAGIC, VERSION, Link, LinkBroken, Reply, Request
from strop.device.transport import Stream


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        (b"", "no answer within"),
        (HEADER.pack(MAGIC, VERSION, Reply.DONE, 1, 10) + b"half", "no answer within"),
        (b"HTTP/1.1 400 Bad Request\r\n", "not a Strop agent"),
        (HEADER.pack(MAGIC, VERSION, Reply.DONE, 1, 1 << 31), "not a Strop agent"),
        (HEADER.pack(MAGIC, VERSION + 1, Reply.DONE, 1, 0), "speaks protocol 2"),
        (HEADER.pack(MAGIC, VERSION, 999, 1, 0), "unknown kind"),
    ],
)
def test_a_peer_that_is_no_agent_is_named(answer, cause):
    reading, writing = os.pipe()
    with (
        open(reading, "rb") as from_peer,
        open(writing, "wb", 0) as peer,
        open(os.devnull, "wb") as sink,
    ):
        peer.write(answer)
        with pytest.raises(LinkBroken, match=cause):
            Link(Stream(from_peer, sink), "mock").ask(Request.HELLO, seconds=0.05)

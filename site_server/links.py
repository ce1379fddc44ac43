"""The streams to a site's neighbours, for one attempt."""

import hmac
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from queue import SimpleQueue

import grpc
import numpy as np

from dksvd.aggregation.masks import Masks
from dksvd.aggregation.mixing import Exchange
from dksvd.base.errors import Refusal
from dksvd.wire.channels import CHUNK_BYTES, CONNECT_SECONDS
from dksvd.wire.diagnosis import Diagnosis
from dksvd.wire.v1 import site_pb2 as pb
from dksvd.wire.v1.site_pb2_grpc import SiteStub

_MAX_QUEUED = 16  # chunks from one peer; past that, flow control makes it wait
_HEAD_START = 0.5  # for the end that dials first

Outbox = SimpleQueue[pb.Frame | None]


class LinkFailure(Refusal):
    """The attempt is over, but the run can go on in another."""


class _Inbox:
    """A bounded queue of one peer's frames. It is several times cheaper than a queue.Queue."""

    def __init__(self) -> None:
        self._frames: SimpleQueue[pb.Frame] = SimpleQueue()
        self._room: SimpleQueue[None] = SimpleQueue()
        for _ in range(_MAX_QUEUED):
            self._room.put(None)

    def put(self, frame: pb.Frame) -> None:
        self._room.get()
        self._frames.put(frame)

    def get(self) -> pb.Frame:
        self._room.put(None)
        return self._frames.get()

    def empty(self) -> bool:
        return self._frames.empty()

    def close(self) -> None:
        """Wake the site, and one reader that waits for room."""
        self._frames.put(pb.Frame())
        self._room.put(None)


class Links:
    def __init__(
        self,
        site: str,
        peers: set[str],
        run: str,
        attempt: bytes,
        masks: Masks,
        dial: Callable[[str], grpc.Channel],
    ) -> None:
        self.site, self.peers, self.run, self.attempt = site, peers, run, attempt
        self.sent: Counter[str] = Counter()
        self.rejected: dict[str, str] = {}  # why a peer's stream was cut
        self._awaited: tuple[str, ...] = ()
        self._masks, self._dial = masks, dial
        self._changed = threading.Condition()
        self._failure: str | None = None
        self._inbox = {peer: _Inbox() for peer in peers}
        self._outbox: dict[str, Outbox] = {}  # of the first stream that came up with each peer
        self._sequence: Counter[str] = Counter()
        self._deadline = 0.0  # for the next link to come up
        self._closers: list[Callable[[], object]] = [own.close for own in self._inbox.values()]

    @property
    def waiting_for(self) -> tuple[str, ...]:
        return tuple(peer for peer in self._awaited if self._inbox[peer].empty())

    def connect(self) -> list[str]:
        """Returns the peers that neither end could reach, once no further link comes up."""
        self._deadline = time.monotonic() + CONNECT_SECONDS
        for peer in self.peers:
            threading.Thread(target=self._keep_dialling, args=(peer,), daemon=True).start()
        self._awaited = tuple(sorted(self.peers))
        with self._changed:
            while not self._failure and len(self._outbox) < len(self.peers):
                if (left := self._deadline - time.monotonic()) <= 0:
                    break
                self._changed.wait(left)
            self._awaited = ()
            self._require_open()
            return sorted(self.peers - self._outbox.keys())

    def _keep_dialling(self, peer: str) -> None:
        pause = 0 if self.site < peer else _HEAD_START
        while time.monotonic() < self._deadline:
            with self._changed:
                if self._changed.wait_for(lambda: self._failure or peer in self._outbox, pause):
                    return
            pause, outbox = _HEAD_START, self._greet(peer, "dial")
            # The peer may not be up yet, or not be reachable from this end.
            with suppress(Diagnosis, grpc.RpcError), self._dial(peer) as channel:
                call = SiteStub(channel).Link(iter(outbox.get, None))
                self._on_close(call.cancel)
                try:
                    if self._is_greeting(next(call, None), peer, "answer"):
                        self._read(peer, call, outbox)
                finally:
                    outbox.put(None)

    def answer(self, peer: str, greeting: pb.Frame, frames: Iterator[pb.Frame]) -> Outbox:
        """Take a stream that the peer dialled. Returns the frames to send on it."""
        if peer not in self.peers:
            raise Refusal(f"{peer} is not a neighbour in the current plan")
        if not self._is_greeting(greeting, peer, "dial"):
            raise Refusal(f"{peer} does not hold the mask key that the roster lists")
        outbox = self._greet(peer, "answer")
        self._on_close(lambda: outbox.put(None))
        threading.Thread(target=self._read, args=(peer, frames, outbox), daemon=True).start()
        return outbox

    def _greet(self, peer: str, end: str) -> Outbox:
        """The proof is what stops the CA's holder from answering in a neighbour's place."""
        outbox: Outbox = SimpleQueue()
        proof = self._masks.proof(peer, f"{end} {self.site}")
        outbox.put(pb.Frame(run=self.run, attempt=self.attempt, proof=proof))
        return outbox

    def _is_greeting(self, frame: pb.Frame | None, peer: str, end: str) -> bool:
        expected = self._masks.proof(peer, f"{end} {peer}")
        return frame is not None and hmac.compare_digest(frame.proof, expected)

    def _read(self, peer: str, frames: Iterator[pb.Frame], outbox: Outbox) -> None:
        inbox = self._inbox[peer]
        with self._changed:
            if self._outbox.setdefault(peer, outbox) is outbox:
                # Many daemons on one machine take longer to link up than one link may.
                self._deadline = time.monotonic() + CONNECT_SECONDS
            self._changed.notify_all()
        try:
            for sequence, frame in enumerate(frames, 1):
                if (frame.run, frame.attempt, frame.sequence) != (self.run, self.attempt, sequence):
                    self.rejected[peer] = f"{peer} sent a replayed or stray frame"
                    break
                if frame.ByteSize() > CHUNK_BYTES + 256:
                    self.rejected[peer] = f"{peer} sent an oversized frame"
                    break
                inbox.put(frame)
                if self._failure:
                    break
        except grpc.RpcError:
            pass
        self.close(self.rejected.get(peer, f"the link to {peer} broke"))
        inbox.close()  # Another stream from this peer may have a reader that is still waiting.

    def exchange(self, exchange: Exchange, step: int) -> list[np.ndarray]:
        self._require_open()
        if exchange.send_to:
            self._send(exchange, step)
        self._awaited = exchange.wait_for
        vectors = []
        for peer in exchange.wait_for:
            vectors.append(self._receive(peer, exchange, step))
            self._awaited = self._awaited[1:]
        return vectors

    def _send(self, exchange: Exchange, step: int) -> None:
        content = exchange.vector.data.cast("B")
        for start in range(0, len(content), CHUNK_BYTES):
            chunk = bytes(content[start : start + CHUNK_BYTES])
            for peer in exchange.send_to:
                self._sequence[peer] += 1
                self.sent[peer] += len(chunk)
                self._outbox[peer].put(
                    pb.Frame(
                        run=self.run,
                        attempt=self.attempt,
                        sequence=self._sequence[peer],
                        step=step,
                        kind=exchange.kind.name,
                        size=len(content),
                        chunk=chunk,
                    )
                )

    def _receive(self, peer: str, exchange: Exchange, step: int) -> np.ndarray:
        """The size comes from our own vector, so a peer cannot make us allocate."""
        inbox, size, chunks = self._inbox[peer], exchange.vector.nbytes, []
        for start in range(0, size, CHUNK_BYTES):
            frame = inbox.get()
            self._require_open()
            chunks.append(frame.chunk)
            expected = step, exchange.kind, size, min(CHUNK_BYTES, size - start)
            if (frame.step, frame.kind, frame.size, len(chunks[-1])) != expected:
                raise LinkFailure(f"{peer} sent a frame of the wrong step, kind or size")
        return np.frombuffer(b"".join(chunks), exchange.vector.dtype)

    def _require_open(self) -> None:
        if self._failure:
            raise LinkFailure(self._failure)

    def _on_close(self, closer: Callable[[], object]) -> None:
        with self._changed:
            if not self._failure:
                self._closers.append(closer)
                return
        closer()

    def close(self, reason: str) -> None:
        """End every stream and wake every wait. The neighbours then fail in turn, at once."""
        with self._changed:
            self._failure = self._failure or reason
            closers, self._closers = self._closers, []
            self._changed.notify_all()
        for closer in closers:
            closer()

"""TCP relays on loopback, so that a link between two members can be cut or slowed."""

import asyncio
import threading
from contextlib import suppress

from dksvd.pki.folder import Folder
from dksvd.pki.roster import split_address


class Relays:
    """Points every member's roster at a relay of its own for each site."""

    def __init__(self, federation, round_trip=0.0):
        self._delay, self._cut, self._writers = round_trip / 2, {}, {}
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()
        for member in "coordinator", *federation.addresses:
            for site, address in Folder(federation.root / member).roster().addresses.items():
                if site != member:
                    port = self._call(self._listen(member, site, address))
                    federation.set_address(member, site, f"127.0.0.1:{port}")

    def _call(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    async def _listen(self, caller, site, address):
        async def relay(reader, writer):
            writers = [writer]
            self._writers.setdefault((caller, site), []).append(writers)
            with suppress(OSError):
                if self._cut.get((caller, site)) != "reset":
                    back, forth = await asyncio.open_connection(*split_address(address))
                    writers.append(forth)
                    pipes = (
                        self._pipe(reader, forth, caller, site),
                        self._pipe(back, writer, caller, site),
                    )
                    await asyncio.gather(*pipes)
            for each in writers:
                each.close()

        server = await asyncio.start_server(relay, "127.0.0.1", 0, limit=2**20)
        return server.sockets[0].getsockname()[1]

    async def _pipe(self, reader, writer, caller, site):
        def pass_on(data):
            if not writer.is_closing():
                writer.write(data) if data else writer.close()

        data = True
        while data:
            try:
                data = await reader.read(2**20)
            except OSError:
                data = b""
            while self._cut.get((caller, site)) == "silent":
                await asyncio.sleep(0.05)
            self._loop.call_later(self._delay, pass_on, data)
        await asyncio.sleep(2 * self._delay)

    def block(self, caller, site, how="reset"):
        """Stop caller from reaching site: with resets, or in silence as a firewall does."""

        async def apply():
            self._cut[caller, site] = how
            for writers in self._writers.pop((caller, site), []) if how == "reset" else []:
                for writer in writers:
                    writer.transport.abort()

        self._call(apply())

    def cut(self, a, b, how="reset"):
        self.block(a, b, how)
        self.block(b, a, how)

    def heal(self):
        self._cut.clear()

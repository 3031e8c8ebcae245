import asyncio


class Meeting:
    """Two tasks wait here for each other. Python 3.10 has no `asyncio.Barrier`."""

    def __init__(self):
        self.arrived, self.both = 0, asyncio.Event()

    async def wait(self):
        self.arrived += 1
        if self.arrived == 2:
            self.both.set()
        await self.both.wait()

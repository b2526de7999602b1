"""Images that arrive one at a time, answered a batch at a time."""

import asyncio
import collections
from typing import Any

import numpy as np

from dre_jax import xla
from dre_jax.errors import collected_warnings
from dre_jax.inference.ensemble import Ensemble
from dre_jax.inference.prediction import unknown_warning
from dre_jax.serving.answers import answer

_RECENT = 1000


class Batcher:
    """No image waits for company: a batch is whatever arrived while the last one ran."""

    def __init__(self, ensemble: Ensemble) -> None:
        self.ensemble, self.is_warm = ensemble, False
        self._waiting: asyncio.Queue[tuple[np.ndarray, asyncio.Future[Any]]] = asyncio.Queue()
        self._unknown: collections.deque[bool] = collections.deque(maxlen=_RECENT)

    async def answer(self, image: np.ndarray) -> dict[str, Any]:
        self._waiting.put_nowait((image, future := asyncio.get_running_loop().create_future()))
        return await future

    async def work(self) -> None:
        network, size = self.ensemble.network, self.ensemble.network.batch_size
        for power in range(size.bit_length()):  # Batches are padded to these sizes.
            blank = np.zeros((1 << power, *network.preprocess.image_shape), np.uint8)
            await asyncio.to_thread(self._answers, blank)
        self.is_warm = True
        while True:
            batch = [await self._waiting.get()]
            batch += [
                self._waiting.get_nowait() for _ in range(min(size - 1, self._waiting.qsize()))
            ]
            await self._serve(*zip(*batch, strict=True))

    def drift(self) -> dict[str, Any]:
        unknown, count, detector = sum(self._unknown), len(self._unknown), self.ensemble.detector
        if detector is None:
            return {}
        recent = {"images": count, "unknown": unknown, "usual_share": detector.false_alarms}
        return {"recent": recent, "warning": unknown_warning(unknown, count, detector)}

    async def _serve(self, images: Any, futures: Any) -> None:
        try:
            answers = await asyncio.to_thread(self._answers, np.stack(images))
        except Exception as error:  # It fails these requests, and the service goes on.
            for future in (each for each in futures if not each.done()):
                future.set_exception(error)
            return
        for future, each in zip(futures, answers, strict=True):
            self._unknown.append(bool(each["unknown"]))
            if not future.done():
                future.set_result(each)

    @xla.in_32_bits
    def _answers(self, images: np.ndarray) -> list[dict[str, Any]]:
        with collected_warnings():  # `drift` says that many are unknown.
            batches = list(self.ensemble.predictions(images))
        return [answer(self.ensemble, b, row) for b in batches for row in range(len(b[0].input))]

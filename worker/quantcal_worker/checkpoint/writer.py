"""Writes the checkpoint's files. Any number of writers may share the work."""

from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import takewhile
from typing import Final

from quantcal_api.outcome import Cause
from quantcal_worker.checkpoint import tensor_check
from quantcal_worker.checkpoint.compute_device import ComputeDevice
from quantcal_worker.checkpoint.conversion import LayerConverter, Task
from quantcal_worker.checkpoint.model_folder import ModelFolder, as_json
from quantcal_worker.common.errors import StageError
from quantcal_worker.common.lookahead import map_ahead
from quantcal_worker.model.source import INDEX
from quantcal_worker.quantization.layout import LayerPlan, Layout, Shard
from quantcal_worker.statistics.channel_file import ChannelFile
from quantcal_worker.statistics.ranges import Ranges
from quantcal_worker.storage.safetensors import StoredTensor
from quantcal_worker.storage.tensor_stream import NamedTensor, TensorMeta, as_safetensors

_THREADS: Final = 4
_BYTES_AHEAD: Final = 384 * 2**20
"""The most that the tasks under way may add up to in `Task.size`, unless one is larger."""

_END_OF_FILE: Final = Task(run=list, size=0)
"""This is the only task that gives no tensors, and so it marks where a shard ends."""


@dataclass(frozen=True)
class Writer:
    layout: Layout
    ranges: Ranges
    channels: ChannelFile
    folder: ModelFolder

    def write_shards(self, shards: Sequence[Shard], compute: ComputeDevice) -> Iterator[Shard]:
        """Yields each shard once it is stored. Work on the next one has begun by then."""

        def tasks() -> Iterator[Task]:
            for shard in shards:
                for layer in shard.layers:
                    yield from self.converter(layer, compute).tasks()
                yield _END_OF_FILE

        with closing(_in_order(tasks())) as results:
            for shard in shards:
                self._store(shard, takewhile(len, results))
                yield shard

    def converter(
        self, layer: LayerPlan, compute: ComputeDevice, *, is_refined: bool = False
    ) -> LayerConverter:
        return LayerConverter(
            layer, self.layout, self.ranges, self.channels, compute, is_refined=is_refined
        )

    def write_converted(self, shard: Shard, converters: Iterable[LayerConverter]) -> None:
        with closing(_in_order(task for each in converters for task in each.tasks())) as results:
            self._store(shard, results)

    def _store(self, shard: Shard, results: Iterable[list[NamedTensor]]) -> None:
        pieces = (piece for result in results for piece in result)
        self.folder.write(shard.file, as_safetensors(self.layout.tensors(shard), pieces))

    def finish(self) -> None:
        """Writes every missing file but the card and config.json. All shards must be there."""
        layout, folder = self.layout, self.folder
        unwritten = folder.unwritten()
        if layout.format.KV_FILE in unwritten:
            scales = layout.kv_scales(self.ranges)
            entries = {
                name: TensorMeta(each.dtype, tuple(each.shape)) for name, each in scales.items()
            }
            folder.write(layout.format.KV_FILE, as_safetensors(entries, scales.items()))
        written = self._checked_tensors()
        index = {
            "metadata": {"total_size": sum(tensor.size for tensor in written.values())},
            "weight_map": {name: written[name].file for name in sorted(written)},
        }
        documents = layout.documents | {INDEX: index}
        for name in unwritten:
            if name in documents:
                folder.write(name, [as_json(documents[name])])
            elif name in layout.copies:
                folder.write(name, [layout.source.read(layout.copies[name])])

    def _checked_tensors(self) -> dict[str, StoredTensor]:
        try:
            written = tensor_check.written_tensors(self.folder)
            if lacking := next(tensor_check.lacking(self.layout, written), None):
                file, name, entry = lacking
                raise ValueError(f"{file} lacks {name} as {entry.dtype} {entry.shape}")
        except ValueError as error:
            raise StageError(Cause.COUNT_MISMATCH, f"{error}: delete it and run again") from error
        return written


def _in_order(tasks: Iterable[Task]) -> Generator[list[NamedTensor], None, None]:
    """Runs the tasks in threads, as far ahead as memory allows, and yields results in order."""
    return map_ahead(
        lambda task: task.run(), tasks, threads=_THREADS, most=_BYTES_AHEAD, size=lambda t: t.size
    )

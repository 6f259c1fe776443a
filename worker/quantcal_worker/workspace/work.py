"""Reads and writes work/FINGERPRINT: the plans, each unit's tokens and each unit's result.

Everything here follows from the fingerprint, so runs cannot disturb each other. A damaged file
counts as missing, and is made again.
"""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import accumulate, islice

import numpy as np
import safetensors.numpy

from quantcal_worker.common.damage import missing_input
from quantcal_worker.dataset.sample import Sample, TokenIds, token_digest
from quantcal_worker.plan.types import Plan, Refinement, SearchPlan, Unit
from quantcal_worker.quantization.plan import QuantizationPlan
from quantcal_worker.statistics import codec
from quantcal_worker.statistics.observation import Statistics
from quantcal_worker.storage import Folder
from quantcal_worker.storage.backend import parallel_map
from quantcal_worker.storage.safetensors import read_header
from quantcal_worker.workspace.image_store import IMAGES, ImageStore
from quantcal_worker.workspace.usage import Usage

_HAS_IMAGES = {"has_images": np.ones(1, np.uint8)}
"""A unit's file holds this, so that lost images are never taken for none."""


@dataclass(frozen=True)
class WorkDir:
    folder: Folder

    @property
    def usage(self) -> Usage:
        return Usage(self.folder / "usage")

    def write_plan(self, plan: Plan) -> None:
        self.folder.write(_plan_file(plan.request), plan.model_dump_json().encode())

    def read_plan(self, request: str) -> Plan | None:
        return self.folder.read_model(_plan_file(request), Plan)

    def delete_plan(self, request: str) -> None:
        self.folder.delete([_plan_file(request)])

    def write_quantization_plan(self, key: str, plan: QuantizationPlan) -> None:
        self.folder.write(f"quantization-{key}.json", plan.model_dump_json().encode())

    def read_quantization_plan(self, key: str) -> QuantizationPlan | None:
        return self.folder.read_model(f"quantization-{key}.json", QuantizationPlan)

    def write_samples(self, plan: Plan, samples: Sequence[Sample]) -> None:
        remaining, files = iter(samples), {}
        for unit in plan.units:
            own = list(islice(remaining, len(unit.lengths)))
            self._images.write(str(unit.index), own)
            ids = np.concatenate([sample.ids for sample in own])
            marks = _HAS_IMAGES if any(sample.spans for sample in own) else {}
            files[_file(unit)] = safetensors.numpy.save({"ids": ids} | marks)
        parallel_map((self.folder / "units").write, files, files.values())

    def read_samples(self, unit: Unit) -> list[Sample]:
        folder = self.folder / "units"
        try:
            stored = safetensors.numpy.load(folder.read(_file(unit)))
        except (FileNotFoundError, safetensors.SafetensorError) as error:
            raise missing_input(f"{folder.uri}/{_file(unit)}") from error
        rows = np.split(stored["ids"], list(accumulate(unit.lengths[:-1])))
        if stored.keys().isdisjoint(_HAS_IMAGES):
            return list(map(Sample, rows))
        if not (samples := self._images.read(str(unit.index), rows)):
            raise missing_input(f"{self._images.folder.uri}/{unit.index}.json")
        return samples

    def write_rows(self, planned: Refinement | SearchPlan, rows: Sequence[Sample]) -> None:
        content = safetensors.numpy.save({"ids": np.concatenate([row.ids for row in rows])})
        (self.folder / "units").write(_rows_file(planned), content)

    def read_rows(self, planned: Refinement | SearchPlan) -> list[TokenIds]:
        folder, file = self.folder / "units", _rows_file(planned)
        with suppress(FileNotFoundError, safetensors.SafetensorError):
            ids = safetensors.numpy.load(folder.read(file))["ids"]
            rows = np.split(ids, list(accumulate(planned.lengths[:-1])))
            if token_digest(map(Sample, rows)) == planned.tokens:
                return rows
        raise missing_input(f"{folder.uri}/{file}")

    @property
    def _images(self) -> ImageStore:
        return ImageStore(self.folder / "units" / IMAGES)

    def make_partials_folder(self) -> None:
        """Makes the folder on a volume, as this process's user.

        Ray's workers may run as root, and the last stage could not empty a folder that they made.
        """
        if path := (self.folder / "partials").path:
            path.mkdir(parents=True, exist_ok=True)

    def write_partial(self, unit: Unit, statistics: Statistics) -> None:
        (self.folder / "partials").write(_file(unit), codec.encode(statistics, checksum=True))

    def read_partial(self, unit: Unit) -> Statistics | None:
        """Returns a unit's result. A damaged one is deleted, so that the unit runs again."""
        folder = self.folder / "partials"
        try:
            return codec.decode(folder.read(_file(unit)))
        except (KeyError, TypeError, ValueError):
            folder.delete([_file(unit)])
            return None

    def partial_uri(self, unit: Unit) -> str:
        return f"{self.folder.uri}/partials/{_file(unit)}"

    def unfinished(self, units: Sequence[Unit]) -> list[Unit]:
        stored = whole_tensor_files(self.folder / "partials", map(_file, units))
        return [unit for unit in units if _file(unit) not in stored]


def whole_tensor_files(folder: Folder, names: Iterable[str]) -> set[str]:
    """Returns the safetensors files that exist, and are as long as their headers say."""
    present = folder.files()

    def if_whole(name: str) -> str | None:
        try:
            read_header(folder.read_range, name, present[name].size)
        except (FileNotFoundError, ValueError):
            return None
        return name

    return set(filter(None, parallel_map(if_whole, present.keys() & set(names))))


def _plan_file(request: str) -> str:
    return f"plan-{request}.json"


def _rows_file(planned: Refinement | SearchPlan) -> str:
    return f"rows-{planned.tokens}.safetensors"


def _file(unit: Unit) -> str:
    return f"{unit.index:06}.safetensors"

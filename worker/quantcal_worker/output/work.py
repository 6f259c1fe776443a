"""work/FINGERPRINT: the plan, each unit's tokens and each unit's result.

All of it follows from the fingerprint, so runs cannot disturb each other here.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, islice

import numpy as np
import safetensors.numpy

from quantcal_worker.dataset.tokens import TokenIds
from quantcal_worker.output.usage import Usage
from quantcal_worker.planning.plan import Plan, Unit
from quantcal_worker.statistics import codec
from quantcal_worker.statistics.observation import Statistics
from quantcal_worker.storage import Folder


@dataclass(frozen=True)
class Work:
    folder: Folder

    @property
    def usage(self) -> Usage:
        return Usage(self.folder / "usage")

    def write_plan(self, plan: Plan, samples: Sequence[TokenIds]) -> None:
        stored, remaining = (self.folder / "units").files(), iter(samples)
        for unit in plan.units:
            ids = np.concatenate(list(islice(remaining, len(unit.lengths))))
            if _file(unit) not in stored:
                (self.folder / "units").write(_file(unit), safetensors.numpy.save({"ids": ids}))
        self.folder.write(f"plan-{plan.request}.json", plan.model_dump_json().encode())

    def read_plan(self, request: str) -> Plan:
        return Plan.model_validate_json(self.folder.read(f"plan-{request}.json"))

    def read_samples(self, unit: Unit) -> list[TokenIds]:
        ids = safetensors.numpy.load((self.folder / "units").read(_file(unit)))["ids"]
        return np.split(ids, list(accumulate(unit.lengths[:-1])))

    def write_partial(self, unit: Unit, statistics: Statistics) -> None:
        (self.folder / "partials").write(_file(unit), codec.encode(statistics))

    def read_partial(self, unit: Unit) -> Statistics:
        return codec.decode((self.folder / "partials").read(_file(unit)))

    def unfinished(self, units: Sequence[Unit]) -> list[Unit]:
        stored = (self.folder / "partials").files()
        return [unit for unit in units if _file(unit) not in stored]


def _file(unit: Unit) -> str:
    return f"{unit.index:06}.safetensors"

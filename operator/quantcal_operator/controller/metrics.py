"""The operator's Prometheus metrics. The counters start from zero with the process."""

import threading
from datetime import datetime
from typing import Final, NamedTuple

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from quantcal_api.status import Status

_STAGE_BUCKETS: Final = (30, 60, 120, 300, 600, 1200, 1800, 3600, 7200, 14400, 28800)


class _Recorded(NamedTuple):
    status: Status
    time: datetime


class Metrics:
    def __init__(self, registry: CollectorRegistry) -> None:
        self.errors = Counter(
            "quantcal_reconcile_errors", "Passes over a job that failed", registry=registry
        )
        self._jobs = Gauge("quantcal_jobs", "Jobs", ["namespace", "phase"], registry=registry)
        self._gpus = Gauge("quantcal_gpus", "GPUs held by jobs", ["namespace"], registry=registry)
        self._gpu_seconds = Counter(
            "quantcal_gpu_seconds", "GPUs held, times seconds", ["namespace"], registry=registry
        )
        self._stage_seconds = Histogram(
            "quantcal_stage_duration_seconds",
            "From the first attempt at a stage to its end",
            ["stage"],
            buckets=_STAGE_BUCKETS,
            registry=registry,
        )
        self._last: dict[tuple[str, str], _Recorded] = {}
        self._lock = threading.Lock()

    def record(self, namespace: str, name: str, status: Status | None, now: datetime) -> None:
        """Updates the metrics from a job's stored status, which is None once the job is gone."""
        with self._lock:
            if last := self._last.pop((namespace, name), None):
                self._count(namespace, last.status, -1)
                seconds = max(0.0, (now - last.time).total_seconds())
                self._gpu_seconds.labels(namespace).inc(last.status.gpus * seconds)
            if status:
                self._last[namespace, name] = _Recorded(status, now)
                self._count(namespace, status, +1)

    def time_stages(self, old: Status, new: Status) -> None:
        for stage in new.stages:
            if stage.completion_time and stage.attempts and stage.name not in old.completed_stages:
                seconds = (stage.completion_time - stage.start_time).total_seconds()
                self._stage_seconds.labels(stage.name).observe(seconds)

    def _count(self, namespace: str, status: Status, sign: int) -> None:
        self._jobs.labels(namespace, status.phase).inc(sign)
        self._gpus.labels(namespace).inc(sign * status.gpus)

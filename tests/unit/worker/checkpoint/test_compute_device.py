from types import SimpleNamespace

from quantcal_worker.checkpoint.compute_device import open_compute_device


def test_work_that_overlaps_on_the_device_is_counted_once(monkeypatch):
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr("quantcal_worker.checkpoint.compute_device.time", clock)

    def work(seconds):
        clock.now += seconds

    with open_compute_device(allow_gpu=False) as compute:
        with compute.exclusively():
            work(3)
            list(compute.map(work, [4]))
        work(100)
        assert compute.busy_seconds == 7

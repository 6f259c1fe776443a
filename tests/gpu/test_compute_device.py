import torch

from quantcal_worker.checkpoint.compute_device import open_compute_device


def test_the_writer_is_on_its_workers_stream_whatever_an_engine_has_left():
    with torch.cuda.stream(torch.cuda.Stream()), open_compute_device(allow_gpu=True) as compute:
        [in_worker] = compute.map(lambda _: torch.cuda.current_stream(), [None])
        assert torch.cuda.current_stream() == in_worker

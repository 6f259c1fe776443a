import itertools

import pytest

from quantcal_api.spec import Spec
from quantcal_worker.common.errors import StageError
from quantcal_worker.dataset.samples import samples_after
from quantcal_worker.dataset.tokens import Encoder
from quantcal_worker.model.source import SourceModel
from tests.support.byte_tokenizer import write_tokenizer
from tests.support.models import write_tiny_model


@pytest.fixture(scope="session")
def chat_model(tmp_path_factory):
    """With its tokenizer, loaded once in the way that every job loads it."""
    folder = write_tokenizer(write_tiny_model(tmp_path_factory.mktemp("chat"), "qwen3"))
    spec = Spec(model={"uri": str(folder)}, dataset={"uri": "-"}, output={"uri": "-"})
    source = SourceModel(spec.model, spec.storage)
    return spec, source, Encoder(source, trust_remote_code=False)._tokenizer


@pytest.fixture
def read(chat_model, monkeypatch):
    spec, source, tokenizer = chat_model
    monkeypatch.setattr(Encoder, "_tokenizer", tokenizer)

    def read(uri, *, used=0, length=1000, **options):
        dataset = type(spec.dataset)(uri=str(uri), **options)
        samples = samples_after(used, spec, source, dataset, length)
        read.skipped, read.notes = samples.skipped, samples.notes
        return [sample.tolist() for sample in samples.ids]

    return read


@pytest.fixture
def refused(read):
    def refused(uri, **options):
        with pytest.raises(StageError) as caught:
            read(uri, **options)
        assert caught.value.cause == "InvalidDataset", caught.value
        return str(caught.value)

    return refused


@pytest.fixture
def save(tmp_path):
    """Writes files into a new folder, and returns the only one, or else the folder."""
    count = itertools.count()

    def save(files):
        folder = tmp_path / f"data {next(count)}"
        for name, content in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content)
        return folder / name if len(files) == 1 else folder

    return save

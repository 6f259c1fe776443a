"""A job file that would take long to read, or names a path that cannot be, is refused at once."""

import time

import pytest

from quantcal_worker.cli.jobfile import documents

DOUBLING = "a0: &a0 [1]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (f"{DOUBLING}? *a40\n: 1", "has a list or a mapping as a key"),
        (f"a: [{'1,' * 500_000}]", "over 1,000 values"),
        (f"a: {'1' * 50_000}x", "a: unknown field"),
        (f"model_path: a/{'b' * 300}\nptq_data_path: a\noutput_dir: b", "model.uri"),
    ],
    ids=["aliases as a key", "many values", "almost a number", "almost a Hub model"],
)
def test_a_file_ends_quickly_with_its_cause(quantcal, tmp_path, monkeypatch, text, words):
    monkeypatch.setattr(documents, "_MOST_VALUES", 1000)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a").mkdir()
    (tmp_path / "job.yaml").write_text(text)
    start = time.process_time()
    result = quantcal("plan", tmp_path / "job.yaml")
    assert time.process_time() - start < 2
    assert (result.exit_code, words in result.stderr) == (2, True), result.stderr[-300:]


@pytest.mark.parametrize("section", ["model", "dataset", "output"])
@pytest.mark.parametrize(
    ("uri", "words"), [("a" * 300, "too long"), ("loop/a", "symbolic links")], ids=["long", "loop"]
)
def test_a_path_that_cannot_be_is_refused_by_field(quantcal, job, tmp_path, section, uri, words):
    (tmp_path / "loop").symlink_to("loop")
    result = quantcal("plan", job(**{section: {"uri": uri}}))
    assert result.exit_code == 2
    assert f"{section}.uri cannot be opened" in result.stderr
    assert words in result.stderr

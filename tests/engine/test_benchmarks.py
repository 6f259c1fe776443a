"""Runs every benchmark at a tiny size, in this process, which has imported vLLM already."""

import json
import pkgutil
import re

import pytest

import benchmarks
from benchmarks import accuracy, calibration, dataset, dispatch, gate, merger, quantizer
from benchmarks.divergence import HELD_OUT, Subject
from tests.support.byte_tokenizer import write_tokenizer
from tests.support.checkout import ROOT
from tests.support.models import write_tiny_model

SHARED = {"divergence", "workloads", "angelslim_peer", "peers"}
"""These modules have no command. The benchmarks that import them run them."""
NUMBER = r"(\d[\d,]*\.?\d*)"


def figures(pattern, printed):
    """For each match, the numbers that stand where the pattern has a #."""
    matches = re.finditer(pattern.replace("#", NUMBER), printed)
    return [[float(each.replace(",", "")) for each in match.groups()] for match in matches]


@pytest.fixture
def printed_by(capsys):
    def run(benchmark, *arguments):
        benchmark.main([str(word) for each in arguments for word in str(each).split()])
        return capsys.readouterr().out

    return run


@pytest.fixture(scope="module")
def subject(tmp_path_factory):
    folder = tmp_path_factory.mktemp("subject")
    model = write_tokenizer(write_tiny_model(folder / "model", "llama", num_hidden_layers=1))
    texts = (f"{7**n} is seven to the power of {n}." for n in range(9, 13 + HELD_OUT))
    articles = folder / "articles.jsonl"
    articles.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return Subject(str(articles), str(model), tokens=32)


def test_every_benchmark_has_a_test():
    files = [__file__, "tests/slow/test_benchmarks.py", "tests/cluster/jobs/test_operator.py"]
    source = "".join((ROOT / file).read_text() for file in files)
    tested = set(re.findall(r"^def test_the_(\w+)_benchmark_", source, re.MULTILINE))
    assert {module.name for module in pkgutil.iter_modules(benchmarks.__path__)} == tested | SHARED
    assert not any("__main__" in (ROOT / f"benchmarks/{name}.py").read_text() for name in SHARED)


def test_the_calibration_benchmark_times_every_variant_and_the_peer(printed_by):
    printed = printed_by(calibration, "tiny", "--profile")
    assert "tiny, 8 prompts, on a CPU" in printed
    assert all(label in printed for label in ("plain prefill", "per head", "channel", "AngelSlim"))
    lines = figures(r"# s \(# to #\) +#x", printed)
    assert len(lines) == 5
    plain = lines[0][0]
    for median, fastest, slowest, ratio in lines:
        assert 0 < fastest <= median <= slowest
        assert ratio == pytest.approx(median / plain, rel=0.2)


def test_the_accuracy_benchmark_agrees_with_verify(printed_by, subject):
    printed = printed_by(accuracy, *subject.arguments, "--no-peer --schemes int8-dynamic")
    pattern = r"int8-dynamic: #, .* perplexity # to #\. verify found #, and # to #"
    ((kl, before, after, verified_kl, *verified),) = figures(pattern, printed)
    assert 0 < kl == pytest.approx(verified_kl, abs=2e-4)
    assert [before, after] == pytest.approx(verified, rel=0.01)


def test_the_accuracy_peers_benchmark_runs_up_to_the_peers(subject, tmp_path, monkeypatch, capsys):
    """The peers cannot be installed beside our transformers, so a fault stands in for them."""
    from benchmarks import accuracy_peers

    def spoil(model, scheme, recipe, *_):
        if scheme == "w4a16":
            model.lm_head.weight.data.mul_(2 if recipe == accuracy_peers.AWQ_GPTQ else 3)
        return model

    monkeypatch.setattr(accuracy_peers, "quantize", spoil)
    results, found = tmp_path / "peer.json", {}
    for each in (("w4a16", "gptq"), ("w4a16", "awq+gptq"), ("nvfp4", "gptq")):
        accuracy_peers.main(accuracy.peer_arguments(subject, *each, results))
        found[each] = json.loads(results.read_text())["kl"]
    assert accuracy_peers.RECIPES.keys() == accuracy.TARGETS.keys()
    assert found["nvfp4", "gptq"] == 0
    assert found["w4a16", "awq+gptq"] > 0.1
    accuracy.print_table({"w4a16": found["w4a16", "awq+gptq"] / 2}, found)
    assert figures(r"w4a16 +\S+ +\S+ +#  0.047", capsys.readouterr().out) == [[0.5]]


def test_the_gate_benchmark_judges_a_recipe(printed_by, subject):
    # The gate adds built-in text until it has enough tokens, and long rows take fewer steps.
    sizes = "--rows articles --recipe int8-dynamic --samples 4 --held-out 2 --tokens 512"
    printed = printed_by(gate, subject.articles, "--model", subject.model, sizes)
    ((kl, limit),) = figures(r"articles, int8-dynamic: KL # \(limit #\).*: passes", printed)
    assert 0 < kl < limit


def test_the_quantizer_benchmark_compares_two_depths(printed_by):
    printed = printed_by(quantizer, "--tiny --layers 10")
    shallow, deep = figures(r"# layers, .* on cpu: # s, .* at most # GiB", printed)
    assert (shallow[0], deep[0]) == (1, 10)
    assert min(*shallow, *deep) > 0
    assert figures(r"#x the memory", printed) == [[pytest.approx(deep[2] / shallow[2], rel=0.01)]]


def test_the_merger_benchmark_merges_every_unit(printed_by):
    printed = printed_by(merger, "--layers 2 --rows 8 --tokens 16")
    # Seven rows fill two units of up to four batches, and the last row is a short unit.
    assert "3 units, 3 of them with Hessian blocks" in printed
    pattern = r"results: # MiB, #% of the weights\nmerged in \d+ s, .* # GiB\nartifacts: # MiB"
    (found,) = figures(pattern, printed)
    assert min(found) > 0


def test_the_dataset_benchmark_reads_each_container_in_order_and_shuffled(printed_by):
    printed = printed_by(dataset, "0.001 --tokens 8")
    assert re.findall(r"(\w+): cat takes", printed) == ["jsonl", "json", "parquet"]
    lines = figures(r"# MiB, seed (?:None|1): [\d.]+ s, [\d.]+ s of CPU, # MiB", printed)
    assert [size for size, _ in lines] == [0, 1] * 6
    assert all(memory > 0 for _, memory in lines)


def test_the_dispatch_benchmark_finds_ranks_busier_with_more_samples(printed_by):
    pattern = r"# samples: #% on average, #% at worst"
    few, _, many = figures(pattern, printed_by(dispatch, "--seeds 2"))
    assert (few[0], many[0]) == (128, 512)
    assert 0 < few[2] <= few[1] < many[2] <= many[1] <= 100

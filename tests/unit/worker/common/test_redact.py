"""A credential must come out nowhere, and a control character only as text."""

import json
import sys
import time

import pytest

from quantcal_worker.common.redact import mask, masked_output, printable_traceback
from quantcal_worker.engine.user_arguments import check_user_arguments
from quantcal_worker.stages import merge
from tests.support.loopback import serving
from tests.unit.worker.object_store import Agreeable

CANARY = "canary/0123+456789"


@pytest.fixture
def failure(quantcal, tmp_path):
    def run(stage, job):
        result = quantcal(stage, job, "--outcome-file", tmp_path / "outcome.json")
        outcome = (tmp_path / "outcome.json").read_text()
        assert result.exit_code
        assert "canary" not in result.output + outcome
        assert not (tmp_path / "out").exists()
        return result.output

    return run


def test_a_store_that_echoes_the_key(failure, job, monkeypatch):
    class Echoing(Agreeable):
        def respond(self):
            return (
                403,
                f"<Error><Message>{self.headers['Authorization']}</Message></Error>".encode(),
            )

    monkeypatch.setenv("AWS_ACCESS_KEY_ID", CANARY)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "secret")
    with serving(Echoing) as endpoint:
        path = job(model={"uri": "s3://bucket/model"}, storage={"endpoint": endpoint})
        assert "Credential=***" in failure("prepare", path)


def test_a_log_line_a_traceback_and_a_message_that_is_cut_inside_it(failure, job, monkeypatch):
    def crash(_):
        print(f"a library says {CANARY}")
        raise RuntimeError("." * 578 + CANARY)

    monkeypatch.setenv("HF_TOKEN", CANARY)
    monkeypatch.setattr(merge, "merge", crash)
    assert "Traceback" in failure("merge", job())


@pytest.mark.parametrize(
    "sections",
    [
        {"model": {"uri": f"s3://id:{CANARY}@bucket/model"}},
        {"dataset": {"uri": f"az://data/rows.jsonl?sv=1&sig={CANARY}"}},
        {"output": {"modelUri": "gs://me:canary@bucket"}},
        {"engine": {"args": {"hf-token": CANARY}}},
        {"engine": {"args": {"model_loader_extra_config": {"s3_access_key_id": CANARY}}}},
        {"engine": {"args": {"additional_config": {"urls": ["redis://:canary@127.0.0.1"]}}}},
    ],
)
def test_a_spec_that_holds_one_is_refused(failure, job, sections):
    assert "storage.secretName" in failure("prepare", job(**sections))


def test_a_line_of_bad_yaml_is_not_quoted(failure, tmp_path):
    (tmp_path / "job.yaml").write_text(f"hf_token: {CANARY}: [")
    assert "line 1" in failure("prepare", tmp_path / "job.yaml")


@pytest.mark.parametrize(
    "arguments",
    [
        {"trust_remote_code": True},
        {"--trust-remote-code": True},
        {"trustRemoteCode": True},
        {"mm_processor_kwargs": {"trust_remote_code": True}},
        {"reasoning_parser_plugin": "/mnt/claims/model/code.py"},
    ],
)
def test_engine_arguments_cannot_trust_remote_code(failure, job, arguments):
    assert "model.trustRemoteCode" in failure("prepare", job(engine={"args": arguments}))


def test_arguments_about_the_models_tokens_are_no_credentials():
    arguments = {"max_encoder_tokens": 8, "tokenizer_mode": "auto", "masked_token_ids": [1]}
    assert check_user_arguments(arguments, "engine.args") == arguments


@pytest.mark.parametrize(
    ("text", "masked"),
    [
        ("key canary%2F0123%2B456789.", "key ***."),
        (
            "GET https://h/a?X-Amz-Signature=ab12&x=1 in",
            "GET https://h/a?X-Amz-Signature=***&x=1 in",
        ),
        ("<AWSAccessKeyId>ASIA1</AWSAccessKeyId>", "<AWSAccessKeyId>***</AWSAccessKeyId>"),
        ("at https://me:pa@ss@host/a", "at https://***@host/a"),
        ("TOKENIZERS_PARALLELISM=false in /var/run/token", None),
        ("az://container@account.dfs.core.windows.net/a:b@c", None),
        ("http://minio:9000/a@b http://[::1]:9000/a@b hf://org/name@main", None),
    ],
)
def test_what_is_masked_and_what_is_left(monkeypatch, text, masked):
    monkeypatch.setenv("AZURE_STORAGE_SAS", f"{CANARY}\n")
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "false")
    monkeypatch.setenv("AWS_WEB_IDENTITY_TOKEN_FILE", "/var/run/token")
    assert mask(text) == (masked or text)


HOSTILE = "a\x1b[2J\x1b[32m\x07\r\x9b\u202e\u2028\nVerdict: passed"
SPELLED = r"a\x1b[2J\x1b[32m\x07\r\u009b\u202e\u2028\nVerdict: passed"


def assert_only_text(output):
    lines = output.split("\n")
    assert all(line.isprintable() for line in lines)
    assert not any(line.startswith("Verdict") for line in lines)


def test_a_fields_name_is_spelled_out_in_an_error(quantcal, job, rows):
    rows.write_text(json.dumps({HOSTILE: 1}) + "\n")
    result = quantcal("plan", job())
    assert result.exit_code == 2
    assert SPELLED in result.stderr
    assert_only_text(result.output)


def test_a_files_name_is_spelled_out_in_the_plan_and_exact_in_its_json(quantcal, job, rows):
    (folder := rows.with_name("data")).mkdir()
    rows.rename(folder / f"{HOSTILE}.jsonl")
    path = job(dataset={"uri": "data"})
    shown, as_json = quantcal("plan", path), quantcal("plan", path, "--json")
    assert SPELLED in shown.stdout
    assert list(json.loads(as_json.stdout)["datasetFiles"]) == [f"{folder}/{HOSTILE}.jsonl"]
    assert_only_text(shown.output + as_json.output)


def test_a_rule_is_spelled_out_in_a_warning(quantcal, job):
    result = quantcal("plan", job(quantization={"scheme": "fp8-static", "ignore": [HOSTILE]}))
    assert f"warning: quantization.ignore: {SPELLED} matches no" in result.stderr
    assert_only_text(result.output)


def test_a_traceback_keeps_its_frames_and_no_message_starts_a_line():
    def crash():
        try:
            raise OSError(HOSTILE)
        except OSError as error:
            raise RuntimeError(HOSTILE) from error

    with pytest.raises(RuntimeError) as caught:
        crash()
    shown = printable_traceback(caught.value)
    assert f"\n    raise OSError(HOSTILE)\nOSError: {SPELLED}\n" in shown
    assert shown.endswith(f"\nRuntimeError: {SPELLED}\n")
    assert_only_text(shown)


@pytest.mark.parametrize(
    ("written", "shown"),
    [
        ("\x1b[36m(pid=7)\x1b[0m one\n\ttwo\n", "(pid=7) one\n\ttwo\n"),
        ("name \x1b]0;title\x07 \x1b[A\rover", r"name \x1b]0;title\x07 \x1b[A\rover"),
        ("\r 50%|█████     |", None),
        ("\x1b[A\x1b[A", None),
        ("日本語 עברית 👩\u200d💻", None),
    ],
)
def test_a_library_keeps_its_lines_and_bars_and_no_other_control(capsys, written, shown):
    with masked_output():
        sys.stderr.write(written)
    assert capsys.readouterr().err == (shown or written)


def test_a_long_text_of_half_urls_is_masked_in_linear_time():
    text, start = "@" + "://a:" * 50_000, time.process_time()
    assert mask(text) == text
    assert time.process_time() - start < 1

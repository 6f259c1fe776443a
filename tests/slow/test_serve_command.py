"""The report's serve command, pasted into a shell on a machine with no GPU.

The server and its client share a network namespace that has only the loopback interface.
"""

import json
import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from quantcal_api.locations import NO_TELEMETRY
from tests.support.byte_tokenizer import write_tokenizer
from tests.support.injected import LOOSE, Engines
from tests.support.isolation import isolated
from tests.support.jobs import ENGINE_SET, LENGTHS, report_in, run_here, write_job
from tests.support.models import write_tiny_model
from tests.support.rows import write_token_rows

SCRIPT = """
{command} --host 127.0.0.1 >server.log 2>&1 &
until curl --silent --fail http://127.0.0.1:8000/health; do kill -0 $! || exit 1; sleep 1; done
curl --silent --json '{request}' --output answer.json http://127.0.0.1:8000/v1/completions
"""


def test_the_serve_command_gives_a_completion_on_a_cpu(tmp_path, monkeypatch):
    Engines(monkeypatch)  # The checkpoint and the report are real, and only the server is vLLM.
    model = write_tokenizer(write_tiny_model(tmp_path / "source", "qwen3"))
    job = write_job(
        tmp_path,
        model,
        write_token_rows(tmp_path / "rows.jsonl", LENGTHS),
        dataset={"samples": 4},
        quantization={"scheme": "fp8-static", "kvCache": {}},
        verification=LOOSE,
    )
    report = report_in(run_here(job))

    request = json.dumps({"prompt": "Hello", "max_tokens": 4, "ignore_eos": True})
    script = SCRIPT.format(command=report["advice"]["serve"], request=request)
    env = {name: value for name, value in os.environ.items() if not name.startswith(ENGINE_SET)}
    env |= NO_TELEMETRY | {"VLLM_HOST_IP": "127.0.0.1", "no_proxy": "127.0.0.1"}
    env["PATH"] = f"{Path(sys.executable).parent}:{env['PATH']}"
    shell = subprocess.Popen(
        [*isolated(), "sh", "-c", script], cwd=tmp_path, env=env, start_new_session=True
    )
    try:
        assert shell.wait(timeout=900) == 0, (tmp_path / "server.log").read_text()
    finally:
        with suppress(ProcessLookupError):
            os.killpg(shell.pid, signal.SIGKILL)

    answer = json.loads((tmp_path / "answer.json").read_text())
    assert "choices" in answer, (tmp_path / "server.log").read_text()
    # The tokenizer has a token for each byte, and one that starts a text.
    assert (answer["usage"]["prompt_tokens"], answer["usage"]["completion_tokens"]) == (6, 4)

import subprocess
import sys

import pytest


@pytest.mark.parametrize(("flag", "words"), [("--help", "verify"), ("--version", "quantcal 0.")])
def test_help_and_version_import_nothing_heavy(flag, words):
    command = [sys.executable, "-X", "importtime", "-m", "quantcal_worker", flag]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert words in result.stdout
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"torch", "numpy", "vllm", "ray", "transformers", "obstore", "pyarrow"}

"""Counts the loads of each model from vLLM's own log, over all of a job's processes."""

import json
import re
from pathlib import Path


class VllmLog:
    def __init__(self, folder):
        self._log, self._config = folder / "vllm.log", folder / "logging.json"
        handler = {"class": "logging.FileHandler", "filename": str(self._log)}
        config = {
            "version": 1,
            "disable_existing_loggers": False,
            "handlers": {"file": handler},
            "loggers": {"vllm": {"handlers": ["file"], "level": "INFO", "propagate": False}},
        }
        self._config.write_text(json.dumps(config))

    @property
    def prefix(self):
        """The start of a command whose engines write to this log."""
        return ["env", f"VLLM_LOGGING_CONFIG_PATH={self._config}"]

    def loads(self, source):
        """Returns how many times the source was loaded, and how many times any other model."""
        text = self._log.read_text()
        models = list(map(Path, re.findall(r"Initializing a V1 LLM engine .*?model='(.+?)'", text)))
        assert text.count("Loading weights took") == len(models)
        return models.count(source), len(models) - models.count(source)

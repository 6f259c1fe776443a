"""Reads how a Dockerfile's image would run, without building it."""

import json
import re
import shlex
from pathlib import PurePosixPath

DEFAULT_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
VARIABLE = re.compile(r"\$(?:(\w+)|\{(\w+)\})")


def runtime_config(text):
    """The last stage's ENTRYPOINT, CMD, USER, ENV and WORKDIR, as in an OCI image config."""
    config, env, arguments = {}, {"PATH": DEFAULT_PATH}, {}
    for keyword, rest in _last_stage(text):
        variables = arguments | env
        match keyword:
            case "ARG":
                arguments |= _assignments(rest, variables)
            case "ENV":
                env |= _assignments(rest, variables)
            case "ENTRYPOINT" | "CMD":
                config[keyword.title()] = _command(rest)
            case "USER":
                config["User"] = _expand(rest, variables)
            case "WORKDIR":
                folder = PurePosixPath(config.get("WorkingDir", "/"), _expand(rest, variables))
                config["WorkingDir"] = str(folder)
    return config | {"Env": [f"{name}={value}" for name, value in env.items()]}


def _last_stage(text):
    lines = [line.strip() for line in text.splitlines()]
    code = "\n".join(line for line in lines if line and not line.startswith("#"))
    stage = []
    for line in code.replace("\\\n", " ").splitlines():
        keyword, _, rest = line.partition(" ")
        stage = [] if keyword.upper() == "FROM" else [*stage, (keyword.upper(), rest.strip())]
    return stage


def _assignments(text, variables):
    pairs = (word.partition("=") for word in shlex.split(text))
    return {name: _expand(value, variables) for name, _, value in pairs}


def _expand(text, variables):
    return VARIABLE.sub(lambda found: variables.get(found[1] or found[2], ""), text)


def _command(text):
    return json.loads(text) if text.startswith("[") else ["/bin/sh", "-c", text]

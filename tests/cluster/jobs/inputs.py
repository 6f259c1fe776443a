"""The settings that the jobs of these tests share. `site/sitecustomize.py` reads the variables."""

LENGTHS = [60, 50, 64, 40] * 150
FP8 = {"scheme": "fp8-static", "kvCache": {}}
FP8_WITHOUT_KV = {"scheme": "fp8-static"}
ON_CPU = {"device": "cpu", "maxBatchedTokens": 64}


def pods_with(*claims, **variables):
    """Returns a `spec.pods` that mounts these claims too, and sets these variables too."""
    variables = {"PYTHONPATH": "/mnt/claims/site"} | variables
    return {
        "resources": {"requests": {"cpu": "500m", "memory": "256Mi"}},
        "claims": [{"name": name, "readOnly": False} for name in ("site", *claims)],
        "env": [{"name": name, "value": value} for name, value in variables.items()],
    }


PODS = pods_with()
IDLE_RAY = pods_with(TEST_IDLE_RAY="1")
"""The pods of a job that never gets beyond Provisioning."""


class Gate:
    """Sets the pace of a job whose pods have `variables`, through files that they wait for."""

    def __init__(self, site, name):
        self.allowed, self._folder = 0, site / name
        self.variables = {"TEST_GATE": f"/mnt/claims/site/{name}"}
        self._folder.mkdir()

    def allow_units(self, count):
        """Lets the stub replicas run the plan's first `count` units."""
        for index in range(self.allowed, count):
            (self._folder / f"allow-{index}").touch()
        self.allowed = max(self.allowed, count)

    def hold(self, stage):
        (self._folder / f"hold-{stage}").touch()

    def release(self, stage):
        (self._folder / f"hold-{stage}").unlink()

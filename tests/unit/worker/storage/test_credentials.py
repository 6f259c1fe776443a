import os

import pytest

from quantcal_worker.storage import credentials


@pytest.mark.parametrize(
    ("service", "variable", "firmware", "custom_endpoint", "asks"),
    [
        ("s3", "AWS_REGION", {"sys_vendor": "LENOVO"}, False, False),
        ("s3", "AWS_WEB_IDENTITY_TOKEN_FILE", {}, True, True),
        ("s3", "AWS_REGION", {"sys_vendor": "Amazon EC2"}, True, True),
        ("s3", "KUBERNETES_SERVICE_HOST", {}, True, False),
        ("gs", "KUBERNETES_SERVICE_HOST", {}, False, True),
        ("gs", "USER", {"product_name": "Google Compute Engine"}, False, True),
        ("gs", "USER", {"sys_vendor": "Amazon EC2"}, False, False),
        ("az", "AZURE_CLIENT_ID", {}, False, True),
        ("az", "USER", {"sys_vendor": "Microsoft Corporation"}, False, False),
    ],
)
def test_an_identity_is_sought_only_where_there_may_be_one(
    tmp_path, monkeypatch, service, variable, firmware, custom_endpoint, asks
):
    for name, text in firmware.items():
        (tmp_path / name).write_text(text)
    with monkeypatch.context() as patch:
        patch.setattr(credentials, "_FIRMWARE", tmp_path)
        patch.setattr(os, "environ", {"HOME": str(tmp_path), variable: "set"})
        assert credentials.may_have_credentials(service, custom_endpoint=custom_endpoint) is asks

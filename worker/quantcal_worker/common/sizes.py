"""Writes a number of bytes for people to read, in the binary units that Kubernetes uses."""


def format_size(size: float) -> str:
    """Returns a text such as `1,250.0 GiB` or `3.5 MiB`. Only a toy model is counted in KiB."""
    if size >= 2**30:
        return f"{size / 2**30:,.1f} GiB"
    if size >= 2**20:
        return f"{size / 2**20:,.1f} MiB"
    return f"{size / 2**10:,.1f} KiB"

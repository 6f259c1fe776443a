"""Reads and writes numbers of bytes in the units that Kubernetes uses."""


def parse_size(quantity: str) -> int:
    """Takes a text that the spec has checked, such as `24Gi` or `1.5T`."""
    amount = quantity.rstrip("KMGTi")
    base, power = 1024 if quantity.endswith("i") else 1000, "KMGT".index(quantity[len(amount)]) + 1
    return int(float(amount) * base**power)


def format_size(size: float) -> str:
    """Returns a text such as `1,250.0 GiB` or `3.5 MiB`. Only a toy model is counted in KiB."""
    if size >= 2**30:
        return f"{size / 2**30:,.1f} GiB"
    if size >= 2**20:
        return f"{size / 2**20:,.1f} MiB"
    return f"{size / 2**10:,.1f} KiB"

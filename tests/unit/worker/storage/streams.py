def breaking(error, *pieces):
    """A stream that fails after these pieces."""
    yield from pieces
    raise error

"""A stand-in for a CUDA toolkit."""


def write_toolkit(folder, release="13.0", programs=("nvcc", "c++", "ninja")):
    """Its programs only print nvcc's version."""
    (folder / "bin").mkdir(parents=True)
    for name in programs:
        program = folder / "bin" / name
        program.write_text(f"#!/bin/sh\necho 'Cuda compilation tools, release {release}, V0'\n")
        program.chmod(0o755)
    return folder

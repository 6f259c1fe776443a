"""Runs a job's stages, one file each: prepare, calibrate, merge, quantize and verify.

Start at `pipeline`, which runs them in order. The stages talk only through storage. Each can be
repeated safely, and skips what is already stored. `prepare` begins with `check`, and the last stage
of a job ends with `publish`.
"""

"""The stages, in order: prepare, calibrate, merge, quantize, verify.

They talk only through storage. Each can be repeated safely, and skips what is already stored.
"""

"""Writes report.json and report.html from stored results.

Start with `contents`, which has the report's fields, and `assemble`, which fills them.
"""

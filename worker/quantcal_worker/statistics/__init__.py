"""Defines calibration statistics on the host, their files, and what is derived from them.

Start with `observation`, which defines a site: a place in the model that is observed. `codec`
stores statistics as safetensors, and `channel_file` reads parts of that file. `artifacts` derives
the JSON files, and `ranges` reads those back.
"""

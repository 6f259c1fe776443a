"""Holds what every layer uses. Start reading at `errors`, which says how a stage fails."""

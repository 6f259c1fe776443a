"""The types that the operator and the worker share. Start at `spec`, and then `stages`."""

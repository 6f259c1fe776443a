"""The type of a manifest, and the labels by which the operator finds its resources again."""

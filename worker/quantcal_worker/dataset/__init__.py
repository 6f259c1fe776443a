"""From a dataset to token ids: files, their rows, a sample of those, and the tokens of each."""

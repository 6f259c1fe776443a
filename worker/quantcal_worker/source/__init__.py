"""The model that a job starts from: its files, its config and its tensors."""

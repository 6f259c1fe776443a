"""A job's output in storage: who may write there, and where the work in progress is kept."""

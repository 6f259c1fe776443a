"""Data parallelism: each rank is one replica that takes the next unit until none is left."""

"""Pure functions that compare two models. Start with `predictions`, for KL and perplexity."""

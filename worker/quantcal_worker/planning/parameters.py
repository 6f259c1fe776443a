"""A model's size from its config alone, for a dry run that has no weights."""

from quantcal_worker.source.config import ModelConfig


def fewest_parameters(config: ModelConfig) -> int:
    """Only what the config leaves no doubt of: one embedding, plain attention and the MLPs."""
    hidden, layers = config._number("hidden_size") or 0, config._number("num_hidden_layers") or 0
    experts = config._number("num_experts", "n_routed_experts", "num_local_experts") or 0
    dense = (config._number("first_k_dense_replace") or 0) if experts else layers
    widths = dense * (config.mlp_width or 0)
    widths += (layers - dense) * experts * (config.expert_width or config.mlp_width or 0)
    attention = 0
    if config.query_heads and config.kv_heads and not config.has_latent_attention:
        head = config._number("head_dim") or hidden // config.query_heads
        attention = 2 * head * (config.query_heads + config.kv_heads)
    return hidden * ((config.vocabulary or 0) + layers * attention + 3 * widths)

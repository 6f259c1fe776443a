"""MiniMax-M2, which stores its experts as Mixtral does."""

from quantcal_worker.model.families.mixtral import Mixtral
from quantcal_worker.model.names import experts_of


class MiniMaxM2(Mixtral):
    architecture = "MiniMaxM2ForCausalLM"
    derives_head_dim = False
    unusual_shapes = r"self_attn\.[qk]_norm"  # Each covers all heads at once.
    draft_count_key = "num_mtp_modules"
    can_serve_draft = False

    def loader_names(self, fused: str) -> tuple[str, ...]:
        """vLLM looks the experts up under `mlp`, by the first one's projections."""
        if not (experts := experts_of(fused)):
            return (fused,)
        renamed = experts.replace(".block_sparse_moe.", ".mlp.")
        return (renamed, *(f"{renamed}.0.{projection}" for projection in ("w1", "w2", "w3")))

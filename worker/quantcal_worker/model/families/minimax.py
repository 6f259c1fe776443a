"""MiniMax-M2, which stores its experts as Mixtral does."""

from quantcal_worker.model.families.mixtral import Mixtral


class MiniMaxM2(Mixtral):
    architecture = "MiniMaxM2ForCausalLM"
    derives_head_dim = False
    unusual_shapes = r"self_attn\.[qk]_norm"  # Each covers all heads at once.
    draft_count_key = "num_mtp_modules"
    can_serve_draft = False

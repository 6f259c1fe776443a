"""Nemotron-H, in which a layer is one norm and one mixer: Mamba2, attention, an MLP or experts.

Its MLPs have no gate, and square the positive outputs of up_proj.
"""

from collections.abc import Collection, Mapping
from typing import Any, Final

from quantcal_worker.model.families.base import Family, SmoothingRules
from quantcal_worker.model.names import experts_of

_NORM_READERS: Final = (
    r"mixer\.(in_proj|[qkv]_proj|(shared_experts\.)?up_proj|gate|fc1_latent_proj)"
)
_EXPERTS_UP: Final = r"mixer\.experts\.\d+\.up_proj"
_OTHERS: Final = r".*\.(o_proj|out_proj|down_proj|fc2_latent_proj)|eh_proj"


class NemotronH(Family):
    architecture = "NemotronHForCausalLM"
    mlp_block = "mixer"
    unusual_shapes = r"mixer\.experts\..*"  # They may work on a latent, which is narrower.
    split_keys = ("mamba_num_heads", "n_groups", "moe_shared_expert_intermediate_size")
    outer_weights = ("embeddings", "norm_f")
    absent_projections = ("gate_proj",)
    stores_draft_apart = True
    in_memory_renames = {}

    def smoothing_rules(self, settings: Mapping[str, Any]) -> SmoothingRules:
        readers, others = f"{_NORM_READERS}|{_EXPERTS_UP}", _OTHERS
        if settings.get("moe_latent_size") is not None:
            readers, others = _NORM_READERS, f"{_OTHERS}|{_EXPERTS_UP}"
        is_squared = settings.get("mlp_hidden_act", "relu2") == "relu2"
        ups = {"down_proj": "up_proj"} if is_squared else {}
        return SmoothingRules({"norm": readers}, others, ups, up_power=2)

    def required_parts(self, layer_type: str) -> set[str]:
        return {"norm.weight"}

    def fused_name(self, module: str, modules: Collection[str]) -> str:
        """The first matmul of any routed expert is observed as gate_up_proj."""
        if experts_of(module) and module.endswith(".up_proj"):
            return module.replace(".up_proj", ".gate_up_proj")
        return super().fused_name(module, modules)

    def loader_names(self, fused: str) -> tuple[str, ...]:
        """vLLM asks about three projections of the first expert, and the one it lacks is None."""
        experts = experts_of(fused)
        return (experts, f"{experts}.0.None") if experts else (fused,)

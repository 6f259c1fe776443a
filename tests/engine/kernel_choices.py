"""Prints the kernels that vLLM's own selection code picks for GPUs that are not here.

Like one of vLLM's workers, it gets nothing from quantcal but environment variables and the plugin.
Only the GPU is faked: its compute capability, and the compiled libraries that need its driver.
"""

import functools
import gc
import importlib
import json
import os
import sys
from types import ModuleType, SimpleNamespace
from unittest import mock

import torch

CAPABILITIES = (80, 89, 90, 100)
gpu = SimpleNamespace(capability=90)


def fake_gpu():
    for name in (
        "vllm._C_stable_libtorch",
        "vllm._moe_C_stable_libtorch",
        "vllm._flashmla_C",
        "vllm._flashmla_extension_C",
        "vllm.vllm_flash_attn._vllm_fa2_C",
        "vllm.vllm_flash_attn._vllm_fa3_C",
    ):
        sys.modules[name] = ModuleType(name)
    torch.cuda.get_device_capability = lambda *_: divmod(gpu.capability, 10)
    torch.cuda.get_device_name = lambda *_: "NVIDIA"
    torch.ops._C.cutlass_scaled_mm_supports_fp8 = lambda capability: capability >= 89
    torch.ops._C.cutlass_scaled_mm_supports_block_fp8 = lambda capability: capability >= 90
    torch.ops._C.cutlass_group_gemm_supported = lambda capability: capability >= 90
    torch.ops._C.cutlass_scaled_mm_supports_fp4 = lambda capability: capability >= 100
    import humming.device
    import vllm.platforms

    humming.device.DeviceInfo.sm_version = property(lambda _: gpu.capability)

    vllm.platforms.builtin_platform_plugins["cuda"] = lambda: (
        "vllm.platforms.cuda.NonNvmlCudaPlatform"
    )
    assert vllm.platforms.current_platform.is_cuda()
    # A worker imports the first before it selects anything. The last allocates on the GPU.
    importlib.import_module("vllm.v1.worker.gpu_worker")
    importlib.import_module("vllm.model_executor.layers.attention.mla_attention")
    with mock.patch("torch.empty"), mock.patch("torch.cuda.get_device_properties"):
        importlib.import_module("vllm.v1.attention.backends.mla.cutlass_mla")


def forget_answers():
    for each in gc.get_objects():
        if type(each) is functools._lru_cache_wrapper and each.__module__.startswith("vllm"):
            each.cache_clear()


def or_none(choose):
    try:
        return choose()
    except ValueError as error:
        if "No valid" not in str(error):
            raise
        return "none"


def attention():
    from vllm.platforms import current_platform
    from vllm.v1.attention.backends.mla.prefill import selector
    from vllm.v1.attention.ops import triton_reshape_and_cache_flash as triton_cache
    from vllm.v1.attention.selector import AttentionSelectorConfig

    picks = {}
    for cache in ("auto", "fp8"):
        for kind, head_size in (("attention", 128), ("MLA", 576)):
            config = AttentionSelectorConfig(
                head_size, torch.bfloat16, cache, None, use_mla=kind == "MLA"
            )
            picks[f"{kind}, {cache} cache"] = or_none(
                functools.partial(current_platform.get_attn_backend_cls, None, config, num_heads=16)
            )
    picks["FP8 cache in Triton"] = str(triton_cache._is_supported_kv_cache_dtype("fp8"))
    for key, value in ((128, 128), (192, 256)):
        sizes = selector.MLADimensions(qk_nope_head_dim=key, qk_rope_head_dim=64, v_head_dim=value)
        config = selector.MLAPrefillSelectorConfig(torch.bfloat16, sizes)
        picks[f"MLA prefill, {value} wide"] = or_none(
            lambda config=config: path(current_platform.get_mla_prefill_backend_cls(config))
        )
    return picks


def experts_config():
    from vllm.model_executor.layers.fused_moe import config as moe
    from vllm.model_executor.layers.fused_moe.activation import MoEActivation

    parallel = moe.FusedMoEParallelConfig.make_no_parallel()
    parallel.tp_size = 2
    return moe.FusedMoEConfig(
        *(128, 8, 4096, 1536, 128, 128, MoEActivation.SILU, "cuda"),
        *(moe.RoutingMethodType.Renormalize, parallel, torch.bfloat16),
    )


def matmuls():
    from vllm.model_executor.kernels import linear
    from vllm.model_executor.kernels.linear.scaled_mm import cutlass
    from vllm.model_executor.layers.fused_moe.oracle import fp8, unquantized
    from vllm.model_executor.layers.quantization.utils import quant_utils as keys

    # vLLM asks for this once, when it is imported.
    cutlass.CUTLASS_BLOCK_FP8_SUPPORTED = gpu.capability >= 90
    experts = experts_config()
    picks = {"experts": path(unquantized.select_unquantized_moe_backend(experts)[1])}
    for scheme, weight, inputs, kernels in (
        ("FP8", keys.kFp8StaticTensorSym, keys.kFp8StaticTensorSym, linear._POSSIBLE_FP8_KERNELS),
        (
            "block FP8",
            keys.kFp8Static128BlockSym,
            keys.kFp8Dynamic128Sym,
            linear._POSSIBLE_FP8_BLOCK_KERNELS,
        ),
    ):
        picks[f"{scheme} experts"] = path(fp8.select_fp8_moe_backend(experts, weight, inputs)[1])
        config = linear.FP8ScaledMMLinearLayerConfig(
            weight, inputs, (4096, 2048), torch.bfloat16, torch.bfloat16
        )
        chosen = linear.choose_scaled_mm_linear_kernel(config, kernels, quantization="fp8_w8a8")
        picks[f"{scheme} linear"] = path(chosen)
    return picks


def microscaling():
    """The linear and the experts' kernel of each scheme, under verification's settings."""
    from vllm.config import get_current_vllm_config
    from vllm.model_executor.kernels import linear
    from vllm.model_executor.layers.fused_moe.oracle import mxfp8, nvfp4, unquantized
    from vllm.model_executor.layers.quantization.utils import quant_utils as keys

    from quantcal_api.schemes import PRESETS
    from quantcal_worker.engine.input_rounding import InputRounding, choose_rounding

    def for_verification(scheme):
        groups, modules = [PRESETS[scheme]], ["model.layers.0.mlp.experts.0.down_proj"]
        plan = SimpleNamespace(groups=groups, modules=modules, has_mxfp4_experts=False)
        return choose_rounding(plan, gpu.capability)

    cases = {"nvfp4 as served": InputRounding()}
    cases |= {scheme: for_verification(scheme) for scheme in ("nvfp4", "mxfp4", "mxfp8")}
    picks, settings = {}, get_current_vllm_config().kernel_config
    for name, rounding in cases.items():
        experts = experts_config()
        experts.moe_backend = rounding.arguments.get("moe_backend", "auto")
        backend = rounding.arguments.get("linear_backend", "auto")
        with rounding.while_starting(), mock.patch.object(settings, "linear_backend", backend):
            unquantized.select_unquantized_moe_backend(experts)  # A job may ignore a layer.
            if name == "mxfp4":  # Its experts have no choice but CUTLASS or Marlin.
                chosen = [type(linear.init_mxfp4_linear_kernel(keys.kMxfp4Dynamic))]
            elif name == "mxfp8":
                kernel = linear.init_mxfp8_linear_kernel(weight_shape=(4096, 2048))
                chosen = [type(kernel), mxfp8.select_mxfp8_moe_backend(experts)[1]]
            else:
                moe = nvfp4.select_nvfp4_moe_backend(experts, keys.kNvfp4Static, keys.kNvfp4Dynamic)
                chosen = [type(linear.init_nvfp4_linear_kernel()), moe[1]]
        picks[name] = [kind.__name__ for kind in chosen]
    return picks


def all_reduce():
    """The communicators that a TP=2 group builds, and what layers that fuse their own can reach."""
    from vllm.distributed.device_communicators import (
        cuda_communicator,
        custom_all_reduce,
        flashinfer_all_reduce,
        pynccl,
        symm_mem,
    )

    def join(self, *_, **__):
        vars(self).update(world_size=2, cpu_group=None, device_group=None, device="cuda:0")
        vars(self).update(unique_name="tp:0", use_all2all=False)

    with (
        mock.patch.object(cuda_communicator.DeviceCommunicatorBase, "__init__", join),
        mock.patch.object(cuda_communicator.CudaCommunicator, "_log_all_reduce_backend_selection"),
        mock.patch.object(pynccl, "PyNcclCommunicator"),
        mock.patch.object(symm_mem, "SymmMemCommunicator"),
        mock.patch.object(custom_all_reduce, "CustomAllreduce"),
        mock.patch.object(flashinfer_all_reduce, "FlashInferAllReduce"),
    ):
        group = cuda_communicator.CudaCommunicator(None, unique_name="tp:0")
    fused = importlib.reload(flashinfer_all_reduce).fi_ar_available
    return {
        "all-reduce": "flashinfer" if group.fi_ar_comm else "vllm",
        "fused all-reduce": "flashinfer" if fused else "vllm",
    }


def others(arguments):
    from vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn import (
        _resolve_gdn_prefill_backend,
    )
    from vllm.utils.deep_gemm import is_deep_gemm_supported
    from vllm.utils.flashinfer import has_flashinfer
    from vllm.v1.sample.ops.topk_topp_sampler import flashinfer_sampler_supported

    sizes = SimpleNamespace(linear_key_head_dim=128, linear_value_head_dim=128)
    model = SimpleNamespace(hf_text_config=sizes, dtype=torch.bfloat16)
    config = SimpleNamespace(additional_config=arguments, model_config=model)
    return {
        "GDN prefill": _resolve_gdn_prefill_backend(config)[1],
        "sampler": "flashinfer" if flashinfer_sampler_supported() else "vllm",
        "autotuning and fusions": "flashinfer" if has_flashinfer() else "none",
        "warm-up": "deepgemm" if is_deep_gemm_supported() else "none",
    }


def path(kind):
    return f"{kind.__module__}.{kind.__name__}"


def on_each_gpu(choose):
    from vllm.config import DeviceConfig, VllmConfig, set_current_vllm_config

    picks = {}
    for gpu.capability in CAPABILITIES:
        forget_answers()
        with set_current_vllm_config(VllmConfig(device_config=DeviceConfig("cpu"))):
            picks[gpu.capability] = choose()
    return picks


def choices(arguments):
    return on_each_gpu(lambda: attention() | matmuls() | all_reduce() | others(arguments))


def main(toolkit):
    fake_gpu()
    from quantcal_worker.engine.arguments import kernel_choices
    from quantcal_worker.engine.cpu import register

    found = {"no toolkit": choices(kernel_choices()), "microscaling": on_each_gpu(microscaling)}

    # An import that has failed leaves nothing behind, so one interpreter can go on from here.
    with mock.patch.dict(os.environ, CUDA_HOME=toolkit, PATH=f"{toolkit}/bin:{os.environ['PATH']}"):
        del sys.modules["flashinfer"], sys.modules["flashinfer.comm"]
        register()
        found["toolkit"] = choices(kernel_choices())

    del sys.modules["flashinfer.comm"], os.environ["VLLM_ALLREDUCE_USE_FLASHINFER"]
    found["stock vLLM"] = choices({})
    print(json.dumps(found))


if __name__ == "__main__":
    main(sys.argv[1])

"""Refuses a model that a job could not use, before any GPU is held."""

from huggingface_hub import is_offline_mode

from quantcal_api.outcome import Cause
from quantcal_api.spec import Spec
from quantcal_api.stages import runs_model
from quantcal_worker.common.errors import StageError
from quantcal_worker.engine.user_arguments import check_user_arguments
from quantcal_worker.model.checks.shapes import wrong_shape_by_transformers
from quantcal_worker.model.config import ModelConfig
from quantcal_worker.model.source import SourceModel
from quantcal_worker.model.tensor_parallel import check_expert_parallel, check_tensor_parallel
from quantcal_worker.model.tied_head import HEAD, is_tied, tied_pair
from quantcal_worker.storage.safetensors import same_values

_INTERLEAVING = ("marlin", "triton_unfused")
"""The MXFP4 kernels that take the rows of gate and up as they come, alternating."""


def check_model(spec: Spec, source: SourceModel) -> None:
    """Runs the checks that are too slow for each stage to repeat. `SourceModel` runs the rest."""
    source.check_generates_text()
    check_expert_parallel(source.config, spec.parallelism)
    if not spec.engine.dummy_weights:
        _check_weights(spec, source)
    if runs_model(spec):
        split = spec.parallelism
        check_tensor_parallel(source.config, split.tensor_parallel, split.expert_parallel)
        check_source_type(source.config, source.uri)
        _check_names_its_class(source)
        if not spec.engine.dummy_weights:
            _check_no_stray_head(source)
    if spec.quantization:
        _check_all_files_are_known(source)
        _check_mxfp4_backend(spec, source)


def _check_names_its_class(source: SourceModel) -> None:
    if source.config.is_tested and not source.config.architectures:
        raise StageError(
            Cause.INVALID_MODEL,
            f"the config of {source.uri} has no `architectures`, so vLLM would take it for an "
            "embedding model: name its causal language model class there",
        )


def _check_mxfp4_backend(spec: Spec, source: SourceModel) -> None:
    """Has the job name the kernels that its checkpoint needs, since config.json cannot."""
    arguments = check_user_arguments(spec.verification.args, "verification.args")
    if source.config.has_mxfp4_experts and arguments.get("moe_backend") not in _INTERLEAVING:
        raise StageError(
            Cause.INVALID_SPEC,
            f"a checkpoint of {source.uri} must be served with --moe-backend {_INTERLEAVING[0]} "
            f"or {_INTERLEAVING[1]}. Beside quantized attention, vLLM 0.35's other kernels, such "
            "as its default on Blackwell, misread these MXFP4 experts and serve noise with no "
            f"error. To go on, set verification.args: {{moe_backend: {_INTERLEAVING[0]}}}",
        )


def _check_all_files_are_known(source: SourceModel) -> None:
    """Refuses to publish from a cache that may be partial, unless HF_HUB_OFFLINE asks for it."""
    outage = source.origin.outage
    if outage and not source.origin.is_listed and not is_offline_mode():
        raise StageError(
            outage.cause,
            f"the cache may lack files of {source.uri} that its checkpoint needs, such as a chat "
            f"template: {outage}. To use the cache as it is, set HF_HUB_OFFLINE",
        )


def _check_weights(spec: Spec, source: SourceModel) -> None:
    config, tensors = source.config, source.tensors
    if not tensors:
        raise StageError(Cause.INVALID_MODEL, f"the weights of {source.uri} hold no tensors")
    check_source_type(config, source.uri)
    if not config.is_tested and (problem := wrong_shape_by_transformers(config, tensors)):
        raise StageError(Cause.INVALID_MODEL, f"{source.uri} {problem}")
    if not (pair := tied_pair(config, tensors)):
        return
    head, embedding = (tensors[name] for name in pair)
    # A checkpoint leaves the head out. vLLM unties it as transformers does, unless it is nested.
    must_be_equal = spec.quantization or "/" in head.file
    if must_be_equal and not same_values(source.origin.read, head, embedding):
        raise StageError(
            Cause.INVALID_MODEL,
            f"{source.uri} ties {pair[0]} to {pair[1]}, but stores other values in it, so loaders "
            "disagree on the model: set tie_word_embeddings to false in config.json",
        )


def _check_no_stray_head(source: SourceModel) -> None:
    """Refuses a stray file that holds a head: vLLM would untie the model because of it."""
    if any(name.endswith(HEAD) for name in source.tensors) or not is_tied(source.config):
        return
    for name, tensor in source.stray_tensors().items():
        if name.endswith(HEAD):
            raise StageError(
                Cause.INVALID_MODEL,
                f"{source.uri} has a tied head, but {tensor.file}, which is not part of the "
                f"model, holds {name} and would make vLLM untie it: move that file out",
            )


def check_source_type(config: ModelConfig, uri: str) -> None:
    if not config.has_usable_weights:
        raise StageError(
            Cause.INVALID_MODEL, f"{uri} is quantized already: use its 16-bit or block-FP8 original"
        )

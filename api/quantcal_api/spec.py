"""The spec of a CalibrationJob. The docstrings become the CRD's descriptions."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from quantcal_api.base import ApiModel
from quantcal_api.pods import ObjectName, Pods
from quantcal_api.schemes import (
    FORMATS_WITH_KV_SCALES,
    FORMATS_WITH_SEVERAL_SCHEMES,
    PRESETS,
    UNQUANTIZED,
    CandidateName,
    FormatName,
    Limits,
    SchemeName,
    format_message,
    group_size_message,
    mixing_message,
    schemes_in,
)

Uri = Annotated[str, Field(min_length=1, max_length=2048)]
ModuleRule = Annotated[str, Field(min_length=1, max_length=512)]
DatasetFormat = Literal["json", "jsonl", "parquet", "csv", "tsv", "text"]


class Model(ApiModel):
    uri: Uri
    """The model is read from hf://ORG/NAME, s3://, gs://, az://, pvc://CLAIM/PATH, or a folder
    beside the job file."""
    revision: str | None = Field(None, min_length=1, max_length=255)
    """The branch, tag or commit of an hf:// model. The plan resolves it to a commit."""
    trust_remote_code: bool = False
    """Allows the Python code that comes with the model to run."""
    cache_claim: ObjectName | None = None
    """A PersistentVolumeClaim in which all pods share the model. It is filled before any GPU is
    held."""

    @model_validator(mode="after")
    def _revision_needs_the_hub(self) -> Self:
        if self.revision is not None and not self.uri.startswith("hf://"):
            raise ValueError("revision applies only to hf:// models")
        return self


class _Rows(ApiModel):
    """The fields that the datasets of calibration and verification share."""

    uri: Uri | None
    samples: int
    max_length: int | None
    seed: int | None = Field(None, ge=0, le=2**31 - 1)
    """Draws the rows of `uri` at random, in a way that the same seed repeats."""
    format: DatasetFormat | None = None
    """The format of the files. By default their extensions tell it."""
    column: str | None = Field(None, min_length=1, max_length=255)
    """The field that holds each row's text, messages or token ids. By default it is found from the
    row's field names."""
    skip_bad_rows: bool = False
    """Counts bad rows and takes later ones in their place. Otherwise a bad row fails the job."""

    @field_validator("samples", "max_length", "seed", mode="before")
    @classmethod
    def _is_no_truth_value(cls, value: object) -> object:
        if isinstance(value, bool):
            raise ValueError(f"must be a whole number, not {str(value).lower()}")
        return value


class Dataset(_Rows):
    uri: Uri
    """The rows are read from a file, a folder, a glob, or hf://datasets/ORG/NAME[@REVISION][/PATH].
    A file holds JSON Lines, a JSON array, Parquet, CSV or plain text."""
    samples: int = Field(512, ge=1, le=1_000_000)
    """The number of rows to use. They are the first ones, unless `seed` is set."""
    max_length: int | None = Field(None, ge=1, le=2**24)
    """Longer rows are cut to this many tokens. The default is 16384, or the model's limit if that
    is lower."""


class Parallelism(ApiModel):
    data_parallel: int = Field(1, ge=1, le=256)
    """The number of replicas of the model. It changes how long a job takes, and never its
    results."""
    tensor_parallel: int = Field(1, ge=1, le=256)
    """The number of GPUs in each replica."""
    expert_parallel: bool = False
    """Gives each GPU of a replica some of the routed experts whole, in place of a slice of each.
    The source and the checkpoint both run this way."""
    gpus_per_node: int = Field(8, ge=1, le=256)
    """A replica with more GPUs than this spans several nodes."""
    gpu_memory: str | None = Field(None, pattern=r"^[1-9][0-9]{0,6}(Mi|Gi|G)$")
    """The memory of each GPU, such as 80Gi. If it is set, a model that cannot fit is refused before
    any GPU is held. A run on one machine detects it."""
    placement_strategy: Literal["PACK", "STRICT_PACK", "SPREAD", "STRICT_SPREAD"] = "PACK"
    """The strategy of the Ray placement group that holds a replica's GPUs."""
    unit_timeout_seconds: int | None = Field(None, ge=1, le=2**31 - 1)
    """If a replica reports nothing for this long, another takes over its unit of work. The default
    is 15 minutes on GPUs and 6 hours on CPUs."""

    @model_validator(mode="after")
    def _gpus_are_bounded(self) -> Self:
        if self.data_parallel * self.tensor_parallel > 4096:
            raise ValueError("dataParallel x tensorParallel must be at most 4096")
        return self

    @model_validator(mode="after")
    def _replica_fits_its_hosts(self) -> Self:
        if self.tensor_parallel <= self.gpus_per_node:
            return self
        if self.placement_strategy == "STRICT_PACK":
            raise ValueError("STRICT_PACK needs tensorParallel to be at most gpusPerNode")
        if self.tensor_parallel % self.gpus_per_node:
            raise ValueError("a tensorParallel above gpusPerNode must be a multiple of it")
        return self

    @property
    def gpus_per_host(self) -> int:
        """The GPUs that one replica takes on each of its hosts."""
        if self.placement_strategy == "STRICT_SPREAD":
            return 1
        return min(self.tensor_parallel, self.gpus_per_node)

    @property
    def hosts_per_replica(self) -> int:
        return self.tensor_parallel // self.gpus_per_host

    @property
    def hosts(self) -> int:
        return self.data_parallel * self.hosts_per_replica


class Engine(ApiModel):
    device: Literal["auto", "cuda", "cpu"] = "auto"
    """The device that runs the model. In a cluster `auto` means `cuda`. On one machine it means
    `cuda` if there is a GPU."""
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = "auto"
    """The type that the model computes in. `auto` means the model's own on a GPU, and `float32` on
    a CPU."""
    gpu_memory_utilization: float = Field(0.85, gt=0, le=1)
    """The share of each GPU's memory that vLLM may take."""
    max_batched_tokens: int = Field(16384, ge=16, le=2**20)
    """The most tokens in one forward pass."""
    args: dict[str, Any] = Field(default_factory=dict)
    """Further vLLM engine arguments. Those that would falsify the statistics are refused."""
    dummy_weights: bool = False
    """Uses random weights, for dry runs and benchmarks. The manifest records this."""


class KvSearch(ApiModel):
    samples: int | None = Field(None, ge=1, le=1_000_000)
    """The search uses only this many of the first samples. By default it uses all."""
    min_multiplier: float = Field(0.8, gt=0)
    """The smallest multiple of the base scale to try."""
    max_multiplier: float = Field(16, gt=0)
    """The largest multiple of the base scale to try."""
    steps: int = Field(50, ge=1, le=1000)
    """The number of multipliers to try. They are evenly spaced on a log scale."""

    @model_validator(mode="after")
    def _bounds_are_ordered(self) -> Self:
        if self.min_multiplier > self.max_multiplier:
            raise ValueError("minMultiplier must not exceed maxMultiplier")
        return self


class KvCalibration(ApiModel):
    granularity: Literal["none", "per-tensor", "per-head"] = "per-tensor"
    """Keys and values get no range, one range a layer, or one range a head."""
    search: KvSearch | None = None
    """Chooses each scale by its squared error. Otherwise a scale is amax / 448."""

    @model_validator(mode="after")
    def _search_needs_statistics(self) -> Self:
        if self.search is not None and self.granularity == "none":
            raise ValueError("search needs a granularity other than none")
        return self


class Calibration(ApiModel):
    from_: Uri | None = Field(None, alias="from")
    """A folder of statistics from quantcal or AngelSlim, which the job uses instead of
    calibrating."""
    collect: Literal["auto", "all"] = "auto"
    """`auto` collects the statistics that this job needs. `all` collects those that any later
    quantization could need."""
    mtp: Literal["auto", "enabled", "disabled"] = "auto"
    """Calibrates the multi-token prediction layer too. `auto` does so if the model has one."""
    kv_cache: KvCalibration = KvCalibration()
    """Statistics of the keys and values that enter attention."""


class KvQuantization(ApiModel):
    k: Literal["static", "dynamic"] = "static"
    """Keys get a `static` scale, or none if `dynamic`, which needs the angelslim format."""
    v: Literal["static", "dynamic"] = "static"
    """Values get a `static` scale, or none if `dynamic`."""
    k_granularity: Literal["per-tensor", "per-head"] | None = None
    """Keys get one scale a layer, or one a head. The default follows the calibration."""
    v_granularity: Literal["per-tensor", "per-head"] | None = None
    """Values get one scale a layer, or one a head. Only the angelslim format lets this differ from
    `kGranularity`."""


class Override(ApiModel):
    match: ModuleRule
    """The modules that take this scheme, written like an entry of `ignore`."""
    scheme: SchemeName
    """The scheme that they take."""


class Search(ApiModel):
    candidates: list[CandidateName] | None = Field(None, min_length=1, max_length=4)
    """The larger schemes that a module may take. The default is the 8-bit scheme that suits a 4-bit
    one, and otherwise `unquantized`."""
    max_size: str | None = Field(None, pattern=r"^[0-9]{1,9}(\.[0-9]{1,6})?[KMGT]i?$")
    """Asks for the most accurate checkpoint whose tensors fit this size, such as 24Gi. Otherwise
    the search finds the smallest one within verification's limits."""


class Quantization(ApiModel):
    scheme: SchemeName
    """The number types of weights and activations, and how they are scaled."""
    format: FormatName = "compressed-tensors"
    """The checkpoint's layout, named after the loader that reads it."""
    kv_cache: KvQuantization | None = None
    """Writes scales for an FP8 KV cache."""
    group_size: Literal[32, 64, 128] | None = None
    """The number of weights that share a scale, if the scheme has groups. The default is the
    largest that fits the model."""
    modules: Literal["all", "routed-experts"] = "all"
    """The linear modules to quantize, apart from those in `ignore`."""
    ignore: list[ModuleRule] = Field(default_factory=list, max_length=1024)
    """The modules to leave unquantized. Each entry is a run of whole name parts, such as
    `layers.0.mlp`, or `re:` and a pattern."""
    overrides: list[Override] = Field(default_factory=list, max_length=1024)
    """Gives some modules another scheme. The first entry that matches a module wins, and `ignore`
    wins over all."""
    search: Search | None = None
    """Measures how sensitive each module is, and gives larger schemes to those that need them. It
    leaves alone the modules in `ignore` and `overrides`."""
    smoothing: bool = True
    """Moves outliers from the inputs into the weights, in the schemes that gain by it."""
    clipping: bool = True
    """Chooses 4-bit scales by the error that they cause, rather than by the largest weight."""
    error_feedback: bool = True
    """Lets later weights make up for the rounding of earlier ones, as GPTQ does."""
    refine: Literal["auto", "enabled", "disabled"] = "auto"
    """Runs the model layer by layer, and rounds each module under its input's full Hessian. `auto`
    does so where that is more accurate, and a GPU or a small model makes it affordable."""
    parallelism: int = Field(1, ge=1, le=256)
    """The number of pods that share the work. It never changes the checkpoint."""

    @property
    def schemes(self) -> list[SchemeName]:
        """Every scheme that a module may take. `scheme` is the first."""
        named = [self.scheme, *(each.scheme for each in self.overrides), *self.candidates]
        return [name for name in dict.fromkeys(named) if name != UNQUANTIZED]

    @property
    def candidates(self) -> list[CandidateName]:
        """What the search may give a module in place of `scheme`."""
        if self.search is None:
            return []
        suitable = [name for name in PRESETS[self.scheme].larger if name in schemes_in(self.format)]
        named = self.search.candidates or suitable[:1] or [UNQUANTIZED]
        return [name for name in dict.fromkeys(named) if name != self.scheme]

    @model_validator(mode="after")
    def _format_holds_it(self) -> Self:
        preset = PRESETS[self.scheme]
        if self.format not in preset.formats:
            raise ValueError(format_message(self.scheme))
        can_mix = self.format in FORMATS_WITH_SEVERAL_SCHEMES
        if not set(self.schemes[1:]) <= set(schemes_in(self.format) if can_mix else ()):
            raise ValueError(mixing_message(self.format))
        if self.kv_cache and self.format not in FORMATS_WITH_KV_SCALES:
            raise ValueError("this format holds no KV scales: remove kvCache")
        dynamic = self.kv_cache and "dynamic" in (self.kv_cache.k, self.kv_cache.v)
        if dynamic and self.format != "angelslim":
            raise ValueError("a dynamic kvCache needs the angelslim format")
        fits = self.group_size in preset.group_sizes and self.format in preset.grouped_formats
        may_mix = can_mix and bool(self.overrides or self.search)
        if self.group_size and not (fits or may_mix):
            raise ValueError(group_size_message(self.scheme))
        return self


class HeldOut(_Rows):
    uri: Uri | None = None
    """By default the rows are those of spec.dataset that calibration does not use. If those have
    under 1,024 tokens, built-in text or rows held back from calibration are used."""
    samples: int = Field(32, ge=1, le=10_000)
    """The number of rows to measure on."""
    max_length: int | None = Field(None, ge=3, le=2**17)
    """Longer rows are cut to this many tokens. The default is 2048, or the model's limit if that is
    lower."""

    @model_validator(mode="after")
    def _layout_needs_files(self) -> Self:
        if (self.format or self.column) and not self.uri:
            raise ValueError("format and column need a uri")
        return self


class Serving(ApiModel):
    requests: int = Field(64, ge=1, le=100_000)
    """The number of requests that are timed."""
    concurrency: int = Field(16, ge=1, le=1024)
    """The number of requests that are sent together."""
    input_length: int = Field(512, ge=1, le=2**20)
    """The number of tokens in each prompt."""
    output_length: int = Field(128, ge=2, le=2**20)
    """The number of tokens generated for each request."""


class Task(ApiModel):
    name: str = Field(min_length=1, max_length=255)
    """A task, group or tag of lm-eval, or one in `taskPath`."""
    limit: int | None = Field(None, ge=1, le=2**31 - 1)
    """Uses only so many of the first questions, of each task in a group. The default is all."""
    min_recovery: float | None = Field(None, ge=0, le=1)
    """The job fails if the checkpoint keeps less than this share of the source's score. By default
    the scores are only reported."""


class Verification(ApiModel):
    enabled: bool = True
    """Publishes the checkpoint only after vLLM has served it and it has passed."""
    tensor_parallel: int | None = Field(None, ge=1, le=256)
    """The number of GPUs that serve the checkpoint. The default is the most that can, up to
    parallelism.tensorParallel."""
    dataset: HeldOut = HeldOut()
    """The rows to measure on. This takes the same fields as spec.dataset."""
    max_kl: float | None = Field(None, ge=0)
    """The job fails above this mean KL divergence from the source model, in nats a token. Each
    scheme has its own default."""
    max_perplexity_increase: float | None = Field(None, ge=0)
    """The job fails if perplexity grows by more than this fraction. Each scheme has its own
    default."""
    allow_emulation: bool = False
    """Publishes a checkpoint that vLLM has no kernel for on these GPUs, if it passes when emulated.
    Otherwise such a checkpoint fails."""
    tasks: list[Task] = Field(default_factory=list, max_length=64)
    """Scores the source and the checkpoint on these tasks."""
    task_path: Uri | None = None
    """A folder with lm-eval tasks of your own, and their data."""
    trust_task_code: bool = False
    """Allows code to run that comes with a task or its data, or that the model writes for it."""
    serving: Serving | None = None
    """Also measures the throughput and latency of the source model and the checkpoint."""
    args: dict[str, Any] = Field(default_factory=dict)
    """Further vLLM engine arguments for the checkpoint, on top of engine.args."""


class Output(ApiModel):
    uri: Uri
    """The folder that receives calibration/, model/, work/ and the report."""
    calibration_uri: Uri | None = None
    """The calibration artifacts go here, instead of calibration/."""
    model_uri: Uri | None = None
    """The checkpoint goes here, instead of model/."""
    overwrite: bool = False
    """Replaces the results of a different job. Otherwise only rejected results are replaced."""
    keep_work: bool = False
    """Keeps the prompts' token ids and the partial results in work/ after the job succeeds."""
    copy_files: list[Annotated[str, Field(min_length=1, max_length=255)]] = Field(
        default_factory=list, max_length=64
    )
    """Glob patterns of the source's files to publish, beyond those that loaders need."""


class Storage(ApiModel):
    secret_name: ObjectName | None = None
    """A Secret whose keys become environment variables, such as AWS_ACCESS_KEY_ID and HF_TOKEN."""
    endpoint: str | None = Field(None, max_length=2048, pattern=r"^https?://[^\s@]+$")
    """The address of an S3-compatible service."""
    ca_bundle: str | None = Field(None, max_length=65536, pattern="-----BEGIN CERTIFICATE-----")
    """Certificates to trust for object storage and the Hub besides the system's, as PEM text."""


class Spec(ApiModel):
    model: Model
    """The model to calibrate, as safetensors."""
    dataset: Dataset | None = None
    """The prompts to calibrate on. A job may leave them out if it has calibration.from, or if its
    checkpoint needs no statistics."""
    parallelism: Parallelism = Parallelism()
    """These settings spread calibration over GPUs."""
    engine: Engine = Engine()
    """These settings say how vLLM runs the model."""
    calibration: Calibration = Calibration()
    """These settings choose the statistics that are collected."""
    quantization: Quantization | None = None
    """The checkpoint to write. Without this, the job ends with the calibration artifacts."""
    verification: Verification = Verification()
    """These settings say how the checkpoint is measured, and what it must pass."""
    output: Output
    """These settings say where the results go."""
    storage: Storage = Storage()
    """These settings say how object storage is reached."""
    pods: Pods = Pods()
    """These settings apply to all of the job's pods. Each role, from `prepare` to `verify`, takes
    the same settings for its own pods. A run on one machine ignores them."""
    suspend: bool = False
    """Stops the job and frees its GPUs. Stored work is kept."""
    backoff_limit: int = Field(3, ge=0, le=100)
    """The number of times that a stage is retried after a fault. Bad input is never retried, and
    preemption does not count."""
    provisioning_deadline_seconds: int = Field(1800, ge=1, le=2**31 - 1)
    """The job fails if the pods that hold a stage's GPUs take this long to start. Time in a queue
    does not count."""
    active_deadline_seconds: int | None = Field(None, ge=1, le=2**31 - 1)
    """The job fails when this long has passed since it started or resumed."""
    cleanup_after_seconds: int = Field(86400, ge=0, le=2**31 - 1)
    """The stages' Jobs and their logs are deleted this long after the job ends. The CalibrationJob
    stays."""

    @property
    def calibrates(self) -> bool:
        return self.dataset is not None and not self.calibration.from_

    @property
    def searches(self) -> bool:
        return self.quantization is not None and self.quantization.search is not None

    @property
    def verifies(self) -> bool:
        return self.quantization is not None and self.verification.enabled

    @property
    def limits(self) -> Limits:
        """The limits that the job sets, and for the others the loosest of its schemes' defaults."""
        assert self.quantization
        given = self.verification.model_dump(
            include=set(Limits._fields), exclude_none=True, by_alias=False
        )
        return max(PRESETS[name].limits for name in self.quantization.schemes)._replace(**given)

    @property
    def verification_parallelism(self) -> Parallelism:
        """The parallelism of verification: one replica, wide enough for either model."""
        width = max(self.parallelism.tensor_parallel, self.verification.tensor_parallel or 1)
        return self.parallelism.replace(data_parallel=1, tensor_parallel=width)

    @property
    def _has_static_kv_scales(self) -> bool:
        kv_cache = self.quantization and self.quantization.kv_cache
        return bool(kv_cache and "static" in (kv_cache.k, kv_cache.v))

    @property
    def _needs_statistics(self) -> bool:
        """Whether the spec alone shows it. `prepare` knows what the weights' algorithms need."""
        return (
            self.quantization is None
            or any(PRESETS[name].needs_ranges for name in self.quantization.schemes)
            or self._has_static_kv_scales
            or self.calibration.collect == "all"
            or self.calibration.kv_cache.search is not None
            or self.output.calibration_uri is not None
        )

    @model_validator(mode="after")
    def _checkpoint_fits_its_hosts(self) -> Self:
        width, hosts = self.verification.tensor_parallel or 1, self.parallelism
        if width > hosts.gpus_per_node and (
            width % hosts.gpus_per_node or hosts.placement_strategy == "STRICT_PACK"
        ):
            raise ValueError(
                "a verification.tensorParallel above gpusPerNode must be a multiple of it, and "
                "rules out STRICT_PACK"
            )
        return self

    @model_validator(mode="after")
    def _search_can_measure(self) -> Self:
        if self.searches and not (self.dataset and self.verification.enabled):
            raise ValueError("quantization.search needs a dataset, and verification")
        return self

    @model_validator(mode="after")
    def _statistics_have_one_origin(self) -> Self:
        if not self.calibration.from_ and not self.dataset and self._needs_statistics:
            raise ValueError(
                "dataset is required for static input or KV scales and for calibration artifacts, "
                "unless there is calibration.from"
            )
        if self.calibration.from_ and not self.quantization:
            raise ValueError("calibration.from needs quantization")
        if self.calibration.from_ and self.output.calibration_uri:
            raise ValueError("calibration.from writes no artifacts: remove output.calibrationUri")
        return self

    @model_validator(mode="after")
    def _kv_scales_need_statistics(self) -> Self:
        if self._has_static_kv_scales and self.calibration.kv_cache.granularity == "none":
            raise ValueError(
                "quantization.kvCache needs a calibration.kvCache.granularity other than none"
            )
        return self

"""Defines the context that each stage opens once, and passes to whatever it calls."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Self

from quantcal_api.outcome import Cause
from quantcal_api.spec import Spec
from quantcal_worker.common.damage import DamagedWorkError
from quantcal_worker.common.digests import digest
from quantcal_worker.common.errors import StageError
from quantcal_worker.model.hashes import Stamp, hash_files
from quantcal_worker.model.identity import code_files, identity_in_format_1, model_identity
from quantcal_worker.model.source import SourceModel
from quantcal_worker.plan.types import Plan, SearchRecord
from quantcal_worker.workspace.output_dir import is_same_run
from quantcal_worker.workspace.work import WorkDir
from quantcal_worker.workspace.workspace import Workspace

if TYPE_CHECKING:
    from quantcal_worker.quantization.layout import Layout


@dataclass(frozen=True)
class JobContext:
    spec: Spec
    plan: Plan
    workspace: Workspace

    @classmethod
    def open(cls, spec: Spec, plan: Plan | None = None) -> Self:
        """Opens the job's output, and by default reads the plan that `prepare` stored there."""
        workspace = Workspace(spec)
        if plan is None:
            workspace.finish_switch()  # A run that was killed while it published may have left one.
            plan = workspace.load_plan()
        return cls(spec, plan, workspace)

    def __reduce__(self) -> tuple[object, tuple[Spec, Plan]]:
        """Lets a Ray actor open the storage anew, with its own node's credentials and mounts."""
        return JobContext.open, (self.spec, self.plan)

    @property
    def work(self) -> WorkDir:
        return self.workspace.work(self.plan.fingerprint)

    @cached_property
    def search(self) -> SearchRecord | None:
        """The search's record, once it has chosen. Its last round is the checkpoint's."""
        if not self.plan.search:
            return None
        lock = self.workspace.output_dir(self.plan, "model").read_lock()
        is_own = is_same_run(lock, self.workspace.run_id(self.plan, "model"))
        return lock.search if lock and is_own else None

    @property
    def quantization_key(self) -> str:
        """The name under which the checkpoint's quantization plan is stored."""
        return self.key_for(self.search.rounds[-1].schemes if self.search else {})

    def key_for(self, chosen: Mapping[str, str]) -> str:
        return digest(self.plan.recipe, chosen) if chosen else self.plan.recipe

    @cached_property
    def layout(self) -> "Layout":
        """The checkpoint's layout, as the stored quantization plan gives it."""
        # This imports torch, which is slow, and which not every process needs.
        from quantcal_worker.quantization.layout import Layout

        if (quantization := self.work.read_quantization_plan(self.quantization_key)) is None:
            raise DamagedWorkError(
                Cause.STAGE_OUT_OF_ORDER,
                f"{self.work.folder.uri} has no quantization plan, or a damaged one: run "
                "`quantcal prepare`",
            )
        return Layout(quantization, self.open_source(), self.plan.side_files.copied)

    def open_source(self) -> SourceModel:
        """Lists the model's files again, and refuses them unless they are as they were planned."""
        source = SourceModel(self.spec.model.replace(revision=self.plan.commit), self.spec.storage)
        if not _is_as_planned(self.spec, source, self.plan):
            raise StageError(
                Cause.INVALID_MODEL, f"{source.uri} has changed since the job was planned"
            )
        return source


def _is_as_planned(spec: Spec, source: SourceModel, plan: Plan) -> bool:
    """Compares the source with the plan. GPUs may be held, so only changed files are hashed."""
    planned, files = plan.source_files, source.origin.files
    if plan.format_version == 1:
        return identity_in_format_1(source) == plan.model_identity
    if not planned.keys() <= files.keys():
        return False
    stamps = {name: Stamp.of(files[name]) for name in planned}
    restamped = [name for name, old in planned.items() if old.stamp != stamps[name]]
    # A FUSE volume numbers its inodes anew on each node, so a new inode alone calls for no hashing.
    # It could also mean another folder with the same ctimes, which the signature tells apart.
    to_hash = [n for n in restamped if planned[n].stamp.replace(inode=stamps[n].inode) != stamps[n]]
    if restamped != to_hash and plan.model_signature and plan.model_signature != source.signature:
        return False
    if any(planned[n].sha256 != now.sha256 for n, now in hash_files(source, to_hash).items()):
        return False
    needed = {*source.weight_files} if plan.model_signature else set()
    if spec.model.trust_remote_code:
        needed.update(code_files(source))
    return needed <= planned.keys() and model_identity(spec, source, planned) == plan.model_identity

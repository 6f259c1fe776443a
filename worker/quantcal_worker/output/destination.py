"""calibration/ and model/ each belong to one run, which claims them with a create-only file."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from pydantic import ValidationError

from quantcal_api.base import ApiModel
from quantcal_api.outcome import Cause
from quantcal_worker.errors import StageError
from quantcal_worker.storage import Folder

OVERWRITE_ADVICE = (
    "Choose another output, or replace what is there by setting output.overwrite (--overwrite on "
    "the command line)"
)

Role = Literal["calibration", "model"]


def claim_file(role: Role) -> str:
    return f".quantcal-{role}.json"


class Claim(ApiModel):
    format_version: Literal[1] = 1
    fingerprint: str
    recipe: str
    """A digest of the settings that turn the statistics into this folder's files."""
    files: list[str]
    """What the run may write here. The first marks the folder as complete."""

    def is_same_run(self, other: "Claim | None") -> bool:
        return bool(other and other.fingerprint == self.fingerprint and other.recipe == self.recipe)


@dataclass(frozen=True)
class Destination:
    folder: Folder
    role: Role

    @property
    def _claim_file(self) -> str:
        return claim_file(self.role)

    def holder(self) -> Claim | None:
        try:
            return self._parse(self.folder.read(self._claim_file))
        except FileNotFoundError:
            return None

    def check_free(self, claim: Claim) -> None:
        """Passes if the folder is empty or this run's own."""
        holder = self.holder()
        if holder is None:
            if strays := [name for name in self.folder.files() if not name.startswith(".")]:
                raise self._taken(f"files that no job wrote, such as {min(strays)}")
        elif holder.fingerprint != claim.fingerprint:
            raise self._taken("the results of another model, other data or other engine settings")
        elif holder.recipe != claim.recipe:
            raise self._taken(f"the results of other {self.role} settings")

    def take(self, claim: Claim, *, overwrite: bool) -> None:
        content = claim.model_dump_json().encode()
        holder = self.holder()
        if overwrite and not claim.is_same_run(holder):
            # First nobody holds it, which stops the old run's writers. The new claim comes last,
            # so old files are never found under it.
            files = list(dict.fromkeys([*claim.files, *(holder.files if holder else ())]))
            vacant = Claim(fingerprint="", recipe="", files=files)
            self.folder.write(self._claim_file, vacant.model_dump_json().encode())
            self.folder.delete(self._replaced(files))
            self.folder.write(self._claim_file, content)
        elif not claim.is_same_run(self._parse(self.folder.create(self._claim_file, content))):
            raise self._taken("the claim of a job that started at the same time")

    def check_held(self, claim: Claim) -> None:
        """Called before each write, since another job may have been told to overwrite."""
        if not claim.is_same_run(self.holder()):
            raise StageError(Cause.OUTPUT_TAKEN, f"another job has taken over {self.folder.uri}")

    def _replaced(self, claimed: Sequence[str]) -> list[str]:
        """Users' own files stay, except weights, which a loader could mix with the new ones."""
        present = self.folder.files(recursive=True)
        weights = [name for name in present if name.endswith(".safetensors") and "/" not in name]
        doomed = [*claimed, *(weights if self.role == "model" else ())]
        return [name for name in dict.fromkeys(doomed) if name in present]

    def _parse(self, content: bytes) -> Claim:
        try:
            return Claim.model_validate_json(content)
        except ValidationError as error:
            raise StageError(
                Cause.OUTPUT_TAKEN,
                f"{self.folder.uri}/{self._claim_file} is damaged or from a newer quantcal",
            ) from error

    def _taken(self, content: str) -> StageError:
        return StageError(
            Cause.OUTPUT_TAKEN, f"{self.folder.uri} holds {content}. {OVERWRITE_ADVICE}"
        )

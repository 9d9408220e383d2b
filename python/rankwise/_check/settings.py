"""What src/checker/check asks of one run."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NoReturn

from rankwise._core import Error


@dataclass(frozen=True)
class Settings:
    role: Literal["candidate", "probe", "seek", "reference", "calibration"]
    folder: str
    scratch: str
    """Where the models that it saves go, if anywhere."""
    first_step: int
    last_step: int
    widen: bool
    """Whether fp32 stands for the 16-bit types."""
    float64: bool = False
    jitter: float = 0
    """How many ulps each weight is moved by, to round the same step afresh."""
    jitter_seed: int = 0
    has_other_past: bool = False
    """Whether it trains up to a late window from other weights."""
    is_alone: bool = False
    """Whether it is rank 0's own program, as a world of one."""
    launch_file: str = ""
    trace: str = ""
    """Where its collectives are logged, if anywhere."""
    skipped_steps: int = 0
    """Steps before step 1, in the unbroken run that a resumed one is held to."""
    source_sites: list[str] = field(default_factory=list)
    """For the probe: where the candidate makes its data."""
    sought: dict[str, Any] = field(default_factory=dict)
    """The name and sketch of a weight that the candidate loaded."""
    candidate: str = ""
    probe: str = ""
    rules: dict[str, list[str]] = field(default_factory=dict)
    data: dict[str, Any] = field(default_factory=dict)
    """Which of the candidate's rows it gets: a DataChoice, of src/checker/check/data_plan.h."""
    lengths: dict[str, int] = field(default_factory=dict)
    """Of the candidate's DataLoaders, by the line that asks."""
    adaptors: list[str] = field(default_factory=list)
    """Files of the user's that register them."""

    @property
    def follows(self) -> bool:
        return self.role in ("reference", "calibration")

    @property
    def store(self) -> Path:
        """The folder of tensors, which all runs share."""
        return Path(self.folder).parent / "tensors"

    @property
    def has_one_share(self) -> bool:
        return len(self.data.get("shares", ())) == 1

    def signal(self, name: str, text: str) -> None:
        """Puts a file, whole, where the checker looks for it."""
        partial = Path(self.folder, f"{name}.{os.getpid()}")
        partial.write_text(text, errors="backslashreplace")
        partial.replace(Path(self.folder, name))

    def refuse(self, reason: str) -> NoReturn:
        """Ends the whole check with `reason`, whatever the program makes of the exception."""
        self.signal("refusal", reason)
        raise Error(reason)

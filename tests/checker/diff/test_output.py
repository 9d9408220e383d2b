"""What the command does when its report cannot be delivered."""

import subprocess
from collections.abc import Callable
from pathlib import Path

import pytest
import torch


@pytest.mark.parametrize("flags", [[], ["--json"]])
def test_a_report_that_cannot_be_written_is_no_success(
    save: Callable[..., Path], flags: list[str]
) -> None:
    file = save("a.safetensors", {"weight": torch.ones(4)})
    with open("/dev/full", "w") as full:
        result = subprocess.run(
            ["rankwise", "diff", *flags, file, file], stdout=full, stderr=subprocess.PIPE, text=True
        )
    assert result.returncode == 2
    assert "cannot write to standard output: No space left on device" in result.stderr

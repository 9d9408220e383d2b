"""A release of torch that lacks a private name gets a message, not a traceback into torch."""

from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import rankwise


def test_a_missing_name_is_reported_with_its_purpose_and_the_remedy(
    tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    wait = dist.Work.wait
    with monkeypatch.context() as patch:
        patch.delattr(torch._C, "_dispatch_keyset_full_after")
        with pytest.raises(rankwise.Error) as raised, rankwise.trace(tmp_path):
            pass
    message = str(raised.value)
    assert (
        f"torch {torch.__version__} lacks what Rankwise uses to see operators being called"
        in message
    )
    assert "_dispatch_keyset_full_after" in message
    assert "update Rankwise" in message
    assert dist.Work.wait is wait

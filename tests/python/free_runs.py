"""Records a function three times, as `rankwise.run` would, and has `diff` compare them."""

import tempfile
from pathlib import Path

from rankwise import _torch
from rankwise._verify import RecordedRun, compare


def diff_runs(train, ranks, reference=None, dropout=True, calibrate=True, **rules):
    _torch.import_compiler()
    with tempfile.TemporaryDirectory() as folder:
        parallel, serial, exact = (Path(folder, name) for name in ("parallel", "serial", "exact"))
        RecordedRun(train, parallel, dropout=dropout).on(ranks)
        RecordedRun(reference or train, serial, dropout=dropout).on(1)
        if calibrate:
            RecordedRun(reference or train, exact, dropout=dropout, float64=True).on(1)
        return compare(serial, parallel, exact if calibrate else None, **rules)

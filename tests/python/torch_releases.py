"""What older releases of torch cannot run on the CPU, with or without Rankwise."""

import pytest
import torch
from torch.distributed.pipelining import Schedule1F1B, ScheduleGPipe

FSDP2_ON_CPU = pytest.mark.skipif(
    not hasattr(torch.cpu.Stream, "record_event"), reason="this torch's FSDP2 needs a GPU"
)
LIST_EXCHANGE = pytest.mark.skipif(
    torch.__version__ < "2.7", reason="this torch's Gloo has no all_to_all of lists"
)
# The older 1F1B waits for only the last message of a batch, which hangs on Gloo.
Schedule = Schedule1F1B if torch.__version__ >= "2.8" else ScheduleGPipe

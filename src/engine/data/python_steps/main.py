"""Usage: STEP ARGUMENT... The step prints its result, or why there is none."""

import os
import signal
import sys
from pathlib import Path

from python_steps.documents import encode_documents
from python_steps.files import Refusal, read_text, write_npy
from python_steps.hub import download
from python_steps.text import encode, load_tokenizer

BAD_INPUT, UNSUITABLE = 2, 3


def run(step: str, *arguments: str) -> tuple[int, str]:
    try:
        if step.startswith("download"):
            return 0, str(download(arguments[0], list(arguments[1:]), step == "download"))
        entry, folder, data = map(Path, arguments)
        if step == "tokenize":
            write_npy(entry, encode(load_tokenizer(folder), read_text(data)))
        else:
            write_npy(entry, encode_documents(data, folder if arguments[1] else None))
    except ImportError as error:
        return UNSUITABLE, str(error)
    except (Refusal, OSError) as error:
        return BAD_INPUT, str(error)
    except KeyboardInterrupt:
        return 128 + signal.SIGINT, "interrupted"
    return 0, ""


if __name__ == "__main__":
    status, message = run(*sys.argv[1:])
    sys.stdout.buffer.write(os.fsencode(message))
    sys.exit(status)

"""What ten times the layers, sequences, ranks or checkpoint costs: about ten times, or less.

Best of 3 runs in alternation.
"""

import json
import subprocess
import tempfile
import time
from pathlib import Path


def seconds(*words: object) -> float:
    start = time.perf_counter()
    subprocess.run(["rankwise", *map(str, words)], check=True, capture_output=True)
    return time.perf_counter() - start


def model(folder: Path, layers: int, width: int) -> list[object]:
    path = folder / f"model-{layers}-{width}"
    path.mkdir(exist_ok=True)
    config = {"model_type": "gpt2", "n_layer": layers, "n_embd": width, "n_head": 4}
    (path / "config.json").write_text(json.dumps({**config, "vocab_size": 256, "n_positions": 32}))
    return ["--model", path]


def measure(folder: Path, times: int) -> dict[str, float]:
    verify = ["verify", "--layout", "dp=2,pp=2,tp=2"]
    usual = model(folder, 4, 64)
    train = ["train", "--out", folder / "run", "--overwrite"]
    ranks = f"dp={8 * times},pp=2,tp=2,zero=1"
    large = [*model(folder, 2 * times, 512), "--batch", 1, "--seq-len", 2]
    figures = {
        "verify, 8 layers": seconds(*verify, *model(folder, 8 * times, 64)),
        "verify, 32 sequences": seconds(*verify, *usual, "--batch", 32 * times),
        "verify, 32 ranks": seconds("verify", "--layout", ranks, *usual),
        "train and save, 32 ranks": seconds(*train, "--layout", ranks, *usual, "--steps", 5),
        "plan, 16,384 ranks": seconds(
            "plan", "--json", "--layout", f"dp={2048 * times},pp=2,tp=4", *usual
        ),
        "train and save 77 MB": seconds(
            *train, *large, "--layout", "dp=2,tp=2,zero=1", "--steps", 1
        ),
    }
    resume = ["train", "--resume", folder / "run", "--layout", "pp=2,tp=4,mode=2d", "--steps", 2]
    return {**figures, "resume 77 MB under another layout": seconds(*resume)}


def main() -> None:
    start_up = min(seconds("plan", "--layout", "dp=1") for _ in range(3))
    with tempfile.TemporaryDirectory() as folder:
        rounds = [{times: measure(Path(folder), times) for times in (1, 10)} for _ in range(3)]
    print(f"{'seconds, whole command':36}{'usual':>8}{'tenfold':>9}{'ratio without start-up':>24}")
    for name in rounds[0][1]:
        usual, tenfold = (min(figures[times][name] for figures in rounds) for times in (1, 10))
        ratio = (tenfold - start_up) / max(usual - start_up, 0.01)
        print(f"{name:36}{usual:8.2f}{tenfold:9.2f}{ratio:24.1f}")


if __name__ == "__main__":
    main()

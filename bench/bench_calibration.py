"""False alarms and sensitivity of `verify` on honest runs of the engine."""

import subprocess

if __name__ == "__main__":
    subprocess.run(["bench_calibration", "20"], check=True)

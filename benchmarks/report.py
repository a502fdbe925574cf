"""Times `lapo report` on five made-up runs of the paper's size: 6,940 responses of 5,000 tokens, and 234 steps.

    python benchmarks/report.py [--keep DIR]

The report runs as a process of its own, so the time includes start-up. The runs take 700 MB of disk.
"""

import argparse
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
import report_runs

# 25 tokens at 3.6 characters each, with what JSON and HTML have to escape.
SENTENCE = "Wait, so if x < 3 and y > \\frac{1}{2}, then x·y ≤ 9, which I should check once more here.\n\n"
RUNS = {
    "base": (None, {}),
    "acc_only": ("acc_only", {}),
    "lapo_d": ("lapo_d", {}),
    "lapo_i": ("lapo_i", {}),
    "range": ("lapo_i", {"method.guidance": "range"}),
}


def build(folder: Path) -> None:
    for seed, (name, (method, overrides)) in enumerate(RUNS.items()):
        if method:
            report_runs.training(folder / name, method, overrides, steps=234, batch=128)
        scores = {key: score | {"tokens": 5000} for key, score in report_runs.paper_scores(method).items()}
        report_runs.evaluation(folder / name / "eval", scores, method, seed=seed, text=lambda n: SENTENCE * (n // 25))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--keep", type=Path, metavar="DIR", help="build the runs here, or use those that are here")
    keep = parser.parse_args().keep
    with tempfile.TemporaryDirectory() as scratch:
        folder = keep or Path(scratch)
        if not (folder / "base").exists():
            build(folder)
        started = time.perf_counter()
        command = [sys.executable, "-m", "openrlhf_lapo", "report", *RUNS, "--output", "report"]
        subprocess.run(command, cwd=folder, check=True, stdout=subprocess.DEVNULL)
        seconds, usage = time.perf_counter() - started, resource.getrusage(resource.RUSAGE_CHILDREN)
        responses = sum(path.stat().st_size for path in folder.glob("*/eval/responses.jsonl"))
        print(f"responses    {responses / 1e6:.0f} MB")
        print(f"time         {seconds:.1f} s ({usage.ru_utime + usage.ru_stime:.1f} s of CPU)")
        print(f"peak memory  {usage.ru_maxrss * 1024 / 1e6:.0f} MB")
        print(f"page         {(folder / 'report' / 'report.html').stat().st_size / 1e6:.2f} MB")


if __name__ == "__main__":
    main()

"""Compares our grader with plain math-verify: errors on the labelled cases, and time on them and on real responses.

    python benchmarks/grader.py DATA

Each grader runs as a process of its own, so the times include start-up.
"""

import argparse
import json
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from openrlhf_lapo.files import read_json_lines

PLAIN_MATH_VERIFY = """
import json, sys
from math_verify import parse, verify
for line in open(sys.argv[1]):
    row = json.loads(line)
    gold = row["gold"] if "$" in row["gold"].replace("\\\\$", "") else f"${row['gold']}$"
    print(json.dumps({"correct": verify(parse(gold), parse(row["response"]))}))
"""
GRADERS = {
    "lapo grade": [sys.executable, "-m", "openrlhf_lapo", "grade"],
    "math-verify": [sys.executable, "-c", PLAIN_MATH_VERIFY],
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="the folder that holds grading/ and rollouts/")
    parser.add_argument("--repeats", type=int, default=3, help="runs of each grader; the median time is shown")
    args = parser.parse_args()

    cases = [row for _, row in read_json_lines(args.data / "grading" / "cases.jsonl")]
    print(f"{len(cases)} labelled cases")
    for name, command in GRADERS.items():
        verdicts, times = measure(command, cases, args.repeats)
        mistakes = [verdict for verdict, case in zip(verdicts, cases, strict=True) if verdict != case["correct"]]
        print(f"  {name:12} {len(mistakes):4} errors  {sum(mistakes):3} false accepts  {times}")

    responses = [
        {"gold": str(row["gold"]), "response": response}
        for path in sorted((args.data / "rollouts").glob("r1_*.jsonl.gz"))
        for _, row in read_json_lines(path)
        for response in row.get("responses") or [row["response"]]
    ]
    print(f"{len(responses)} whole responses")
    for name, command in GRADERS.items():
        verdicts, times = measure(command, responses, args.repeats)
        print(f"  {name:12} {sum(verdicts):4} accepted  {times}")


def measure(command: list[str], rows: list[dict], repeats: int) -> tuple[list[bool], str]:
    """The verdicts, and the median wall and CPU times as text."""
    wall, cpu = [], []
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "rows.jsonl"
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        for _ in range(repeats):
            wall_start, cpu_start = time.perf_counter(), children_cpu_s()
            output = subprocess.run([*command, path], stdout=subprocess.PIPE, text=True, check=True).stdout
            wall.append(time.perf_counter() - wall_start)
            cpu.append(children_cpu_s() - cpu_start)
    verdicts = [json.loads(line)["correct"] for line in output.splitlines()]
    return verdicts, f"{statistics.median(wall):6.2f} s wall  {statistics.median(cpu):6.2f} s CPU"


def children_cpu_s() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


if __name__ == "__main__":
    main()

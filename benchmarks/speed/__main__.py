import argparse
import tempfile
from pathlib import Path

from benchmarks.speed.environments import prepare
from benchmarks.speed.measures import MEASURES, Bench

parser = argparse.ArgumentParser(prog="python -m benchmarks.speed")
parser.add_argument("measures", nargs="*", help=f"some of {', '.join(MEASURES)}; all by default")
parser.add_argument("--python", default="3.12", help="the interpreter for both environments; the peer needs 3.12")
parser.add_argument("--repeats", type=int, default=3)
arguments = parser.parse_args()
if unknown := set(arguments.measures) - MEASURES.keys():
    parser.error(f"there is no measure {min(unknown)!r}")

with tempfile.TemporaryDirectory() as scratch:
    bench = Bench(*prepare(arguments.python), Path(scratch), arguments.repeats)
    for name in arguments.measures or MEASURES:
        for line in MEASURES[name](bench):
            print(line, flush=True)

import argparse
import tempfile
from pathlib import Path

from benchmarks.speed.bench import Bench
from benchmarks.speed.environments import prepare
from benchmarks.speed.interfaces import interfaces
from benchmarks.speed.measures import (
    bare_loop,
    cold,
    large_model,
    repository,
    scaling,
    script,
    training,
    tutorial,
    watch,
)
from benchmarks.speed.real_sizes import busy, keys, large_samples, pretrained, reduced_depth

_SMALL = (repository, watch, cold, script, tutorial, training, bare_loop)
_LARGE = (pretrained, busy, large_samples, keys, reduced_depth, large_model, scaling, interfaces)
MEASURES = {each.__name__: each for each in (*_SMALL, *_LARGE)}

parser = argparse.ArgumentParser(prog="python -m benchmarks.speed")
parser.add_argument("measures", nargs="*", help=f"some of {', '.join(MEASURES)}; all by default")
parser.add_argument("--python", default="3.12", help="the interpreter for both environments; the peer needs 3.12")
parser.add_argument("--repeats", type=int, default=3)
parser.add_argument("--tutorial", type=Path, help="a folder with the published tutorial's `configs` and `development`")
arguments = parser.parse_args()
if unknown := set(arguments.measures) - MEASURES.keys():
    parser.error(f"there is no measure {min(unknown)!r}")

with tempfile.TemporaryDirectory() as scratch:
    bench = Bench(*prepare(arguments.python), Path(scratch), arguments.repeats, arguments.tutorial)
    for name in arguments.measures or MEASURES:
        for line in MEASURES[name](bench):
            print(line, flush=True)

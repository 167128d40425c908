"""Speed and memory, as ratios from paired runs. `make bench` runs it; docs/performance.md has the method."""

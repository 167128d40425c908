"""Every default check, on code that was not written for this project: `python -m benchmarks.false_alarms`."""

"""A training run as a process: its folder, signals, ranks and launch."""

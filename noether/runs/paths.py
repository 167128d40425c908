"""Where a run keeps its files."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class CheckpointLocation:
    """A folder of checkpoints, and one of them: a tag such as `latest`, or a count such as `E2`, `U8` or `S32`."""

    folder: Path
    tag: str = "latest"


class PathProvider:
    """The paths inside one run's folder, which may be any folder. Constructing it creates nothing."""

    def __init__(self, folder: Path | str, run_id: str | None = None, stage_name: str | None = None) -> None:
        self.run_output_path = Path(folder)
        self.run_id = run_id or self.run_output_path.name
        self.stage_name = stage_name
        self.checkpoint_path = self.run_output_path / "checkpoints"
        self.logfile_path = self.run_output_path / "log.txt"
        self.config_path = self.run_output_path / "hp_resolved.yaml"
        self.metrics_path = self.run_output_path / "metrics.jsonl"
        self.tracker_path = self.run_output_path / "tracker"

    def checkpoint(self, tag: str = "latest") -> CheckpointLocation:
        return CheckpointLocation(self.checkpoint_path, tag)

"""The correct projects, and the variants that bugs.yaml makes of them."""

import shutil
from dataclasses import dataclass
from pathlib import Path

import yaml

HERE = Path(__file__).parent
PROJECTS = HERE / "projects"


@dataclass(frozen=True)
class Bug:
    name: str
    project: str
    what: str
    file: str
    old: str
    new: str


def read_bugs() -> list[Bug]:
    return [Bug(**entry) for entry in yaml.safe_load((HERE / "bugs.yaml").read_text())]


def project_names() -> list[str]:
    return sorted(config.parent.name for config in PROJECTS.glob("*/config.yaml"))


def write_project(project: str, folder: Path) -> None:
    shutil.copytree(PROJECTS / project, folder, ignore=shutil.ignore_patterns("__pycache__"))


def write_variant(bug: Bug, folder: Path) -> None:
    write_project(bug.project, folder)
    path = folder / bug.file
    text = path.read_text()
    if (count := text.count(bug.old)) != 1:
        raise ValueError(f"{bug.name}: the old text occurs {count} times in {bug.project}/{bug.file}, not once")
    path.write_text(text.replace(bug.old, bug.new))

"""The entry point. Every pytest run loads it, so the rest is imported only once a config turns up."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import pytest

from pytest_noether import hookspecs, options
from pytest_noether.stages import STAGES

if TYPE_CHECKING:
    from pytest_noether.lab import Lab


def pytest_addhooks(pluginmanager: pytest.PytestPluginManager) -> None:
    pluginmanager.add_hookspecs(hookspecs)


def pytest_addoption(parser: pytest.Parser) -> None:
    options.add_options(parser)


def pytest_configure(config: pytest.Config) -> None:
    from pytest_noether.reports.terminal import TerminalReport

    config.addinivalue_line("markers", "noether: a check of a development config")
    for stage in STAGES:
        config.addinivalue_line("markers", f"noether_{stage}: a check of the {stage} stage of a development config")
    options.check_options(config)
    config.pluginmanager.register(TerminalReport(), "noether-terminal")


def pytest_collect_file(file_path: Path, parent: pytest.Collector) -> pytest.Collector | None:
    if file_path.suffix not in (".yaml", ".yml") or file_path.name.endswith(".contract.yaml"):
        return None
    if not any(map(file_path.match, parent.config.getini("noether_files"))):
        if not parent.session.isinitpath(file_path):
            return None
        from noether.config.loading import looks_like_config

        if not looks_like_config(file_path):
            return None
    from pytest_noether.collection import collect_config

    return collect_config(file_path, parent)


@pytest.fixture
def noether_lab(request: pytest.FixtureRequest) -> Iterator[Callable[..., Lab]]:
    """Open a config by its path from the rootdir, with optional overrides such as `"model.width=4"`.

    The result has `dataset(name)`, `batch()`, `model()` and `loss(model, batch)`.
    """
    from pytest_noether.project import labs

    with labs(request.config) as open_lab:
        yield open_lab

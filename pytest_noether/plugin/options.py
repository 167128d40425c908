"""The command-line options, each with an ini twin called `noether_<name>`."""

from __future__ import annotations

import importlib.util
import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from pytest_noether.engine.settings import Settings

_SWITCHES = {
    "train_smoke": "add a short training run, always on the CPU",
    "strict": "fail on warnings, on unmet `requires` and on a model with no loss",
    "stand_in": "where `requires.paths` are missing, check the later stages on batches generated from the contract",
    "record": "write each config's contract beside it",
    "accept": "write each config's present findings beside it, so that only new ones fail",
    "report_samples": "show a few images, masks and boxes in the HTML page, which then holds data",
    "watch": "stay warm, and rerun what a saved file affects",
}
_VALUES = {
    "device": ("cpu|cuda[:N]", "device for scripts, and for the stages from model to callback (default: cpu)"),
    "seed": ("N", "override the configs' seed"),
    "samples": ("N|all", "samples to read from each dataset (default: up to 1024, 256 MB or 30 s)"),
    "memory": ("<N>GB", "a pretrained model that needs more is checked at reduced depth (default: the machine's)"),
    "timeout": ("SECONDS", "limit per check, or 0 for none (default: 300)"),
    "report": ("FILE", "write one self-contained HTML page"),
}
_SET = "override a config key, as in a.b=1; repeatable"
_EXEMPTIONS = ("noether_expected_failures", "noether_skip")
_SCRIPT = 'check a training script, as in "train.py --epochs 1"; for a module, write --noether-script="-m a.b"'
_SCRIPT_FILE = pytest.StashKey[Path]()


def add_options(parser: pytest.Parser) -> None:
    group = parser.getgroup("noether", "checks of PyTorch component configs")
    for name, text in _SWITCHES.items():
        group.addoption(f"--noether-{name.replace('_', '-')}", action="store_true", help=text)
        parser.addini(f"noether_{name}", text, type="bool")
    for name, (metavar, text) in _VALUES.items():
        group.addoption(f"--noether-{name}", metavar=metavar, help=text)
        parser.addini(f"noether_{name}", text)
    group.addoption("--noether-script", metavar="COMMAND", help=_SCRIPT)
    group.addoption("--noether-set", action="append", default=[], metavar="KEY=VALUE", help=_SET)
    parser.addini("noether_set", _SET, type="linelist")
    patterns = ["*_development.yaml", "*_development.yml"]
    parser.addini("noether_files", "names of the configs to collect from folders", type="args", default=patterns)
    parser.addini("noether_expected_failures", "`check: reason` lines that hold for every config", type="linelist")
    parser.addini("noether_skip", "`check or stage: reason` lines that hold for every config", type="linelist")


def option(config: pytest.Config, name: str) -> Any:
    return config.getoption(f"noether_{name}") or config.getini(f"noether_{name}")


def script_file(config: pytest.Config) -> Path | None:
    """That of `--noether-script`, which stands for a config's file."""
    if (text := config.getoption("noether_script")) is None:
        return None
    from noether_base.errors import ConfigError
    from pytest_noether.adapters.script.command import find_command

    try:
        if _SCRIPT_FILE not in config.stash:  # it is asked for with each file that is collected
            config.stash[_SCRIPT_FILE] = find_command(text, [config.invocation_params.dir, config.rootpath]).file
        return config.stash[_SCRIPT_FILE]
    except ConfigError as error:
        raise pytest.UsageError(f"--noether-script: {error.message}. {error.hint or ''}".strip()) from None


def add_script_to_arguments(config: pytest.Config) -> None:
    """Unless other tests are named, it is all that is collected."""
    if (file := script_file(config)) is None:
        return
    for name in (each for each in ("record", "accept") if option(config, each)):
        raise pytest.UsageError(f"--noether-{name} writes beside a config. Put the `script:` line in one.")
    named = config.args if config.args_source is pytest.Config.ArgsSource.ARGS else []
    is_named = any(
        (config.invocation_params.dir / each.partition("::")[0]).resolve() == file.resolve() for each in named
    )
    config.args = [*named, *([] if is_named else [str(file)])]


def check_options(config: pytest.Config) -> None:
    """Refuse bad values before anything is collected. With none given, this imports nothing."""
    if any(option(config, name) for name in (*_VALUES, "set")) or any(map(config.getini, _EXEMPTIONS)):
        _check_device(read_settings(config).device)
    if path := report_path(config):
        require_extra("report", "jinja2", "matplotlib")
        if path.is_dir():
            raise pytest.UsageError(f"--noether-report takes a file, and {path} is a folder")
    elif config.getoption("noether_report_samples"):
        raise pytest.UsageError("--noether-report-samples needs a page to show them in. Add --noether-report=FILE.")


def report_path(config: pytest.Config) -> Path | None:
    """From the working directory if it is given on the command line, and else from the rootdir."""
    name = option(config, "report")
    folder = config.invocation_params.dir if config.getoption("noether_report") else config.rootpath
    return folder / Path(name).expanduser() if name else None


def require_extra(name: str, *modules: str) -> None:
    """The option and the extra that it needs have one name."""
    if missing := [module for module in modules if importlib.util.find_spec(module) is None]:
        raise pytest.UsageError(
            f"--noether-{name} needs the `{name}` extra of pytest-noether. Run `pip install {' '.join(missing)}`."
        )


def read_settings(config: pytest.Config) -> Settings:
    from pytest_noether.engine.settings import Settings

    def matching(name: str, pattern: str) -> str | None:
        value = str(option(config, name))
        if value and not re.fullmatch(pattern, value):
            raise pytest.UsageError(f"--noether-{name} takes {_VALUES[name][0]}, not {value!r}")
        return value or None

    seed, samples = matching("seed", r"\d+"), matching("samples", r"all|[1-9]\d*")
    timeout = matching("timeout", r"\d{1,8}(\.\d*)?|\.\d+")
    memory = matching("memory", r"(?=.*[1-9])\d{1,6}(\.\d{1,4})? ?GB")
    is_debugging = config.getoption("usepdb", False) or config.getoption("trace", False)
    expected_failures, skip = (_exemptions(config, name) for name in _EXEMPTIONS)
    return Settings(
        device=matching("device", r"cpu|mps|cuda(:\d+)?") or "cpu",
        seed=None if seed is None else int(seed),
        samples=None if samples is None else "all" if samples == "all" else int(samples),
        memory=None if memory is None else round(float(memory.removesuffix("GB")) * 1e9),
        overrides=(*config.getini("noether_set"), *config.getoption("noether_set")),
        ini_overrides=len(config.getini("noether_set")),
        timeout=float(timeout or (0 if is_debugging else Settings.timeout)),
        report=option(config, "report") or None,
        expected_failures=expected_failures,
        skip=skip,
        workers=getattr(config, "workerinput", {}).get("workercount", 1),
        **{name: bool(option(config, name)) for name in _SWITCHES},
    )


def _exemptions(config: pytest.Config, name: str) -> dict[str, str]:
    matches = {line: re.fullmatch(r"(\S+?)(?::\s+|\s*=\s*)(\S.*)", line) for line in config.getini(name)}
    if malformed := [line for line, match in matches.items() if match is None]:
        raise pytest.UsageError(f"{name}: write {malformed[0]!r} as `stage::check: the reason`")
    return {match[1]: match[2] for match in matches.values() if match}


def _check_device(device: str) -> None:
    if device == "cpu":
        return
    import torch

    # Asked in the usual way, even `is_available()` leaves CUDA unusable in the fork that runs a script.
    os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
    kind, _, number = device.partition(":")
    count = torch.cuda.device_count() if kind == "cuda" else int(torch.backends.mps.is_available())
    if int(number or 0) >= count:
        raise pytest.UsageError(
            f"--noether-device={device}: torch {torch.__version__} finds {count} {kind} devices here"
        )

"""`expected_failures` and `skip`: of one config, where they must be needed, and of the whole project."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import yaml

from noether_base.errors import ConfigError, KeyPath, NoetherError, did_you_mean
from noether_base.redaction import redacted
from pytest_noether.engine.plan import Plan, Test
from pytest_noether.engine.registry import Check
from pytest_noether.engine.settings import Settings
from pytest_noether.engine.verdicts import Verdict

KEYS = ("expected_failures", "skip")
_NEVER_EXEMPT = ("config", "config::valid", "config::record", "config::accept")
_MOST_TO_PASTE = 24


def _matches(pattern: str, finding: str) -> bool:
    """Only `*` is special, since findings hold brackets."""
    return re.fullmatch(".*".join(map(re.escape, pattern.split("*"))), finding) is not None


@dataclass(frozen=True)
class Exemption:
    name: str
    reason: str
    at: KeyPath | None = None
    """Where the config states it; `None` for one of the project."""
    only: tuple[str, ...] | None = None
    """Patterns for the findings that it covers, if not all."""

    def covers(self, finding: str) -> bool:
        return self.only is None or any(_matches(pattern, finding) for pattern in self.only)

    def unneeded(self, findings: Collection[str]) -> list[str]:
        return [pattern for pattern in self.only or () if not any(_matches(pattern, each) for each in findings)]


@dataclass(frozen=True)
class Coverage:
    """The exemptions of one test, from the most particular on."""

    exemptions: Sequence[Exemption]

    def covers(self, finding: str) -> bool:
        return any(each.covers(finding) for each in self.exemptions)

    def covers_failure(self, result: Verdict) -> bool:
        """One without findings, such as drift, is covered only by an exemption of the whole check."""
        if not result.findings:
            return any(each.only is None for each in self.exemptions)
        return all(map(self.covers, result.findings))

    def applied_to(self, result: Verdict) -> Verdict:
        """The result without what is covered."""
        warnings = tuple(text for text in result.warnings if not all(map(self.covers, result.findings_of(text))))
        if result.diagnosis is not None and not self.covers_failure(result):
            covered = set(filter(self.covers, result.findings))
            evidence = [line for line in result.diagnosis.evidence if line not in covered]
            evidence += [f"(and {len(covered)} that are exempt)"] if covered else []
            left = tuple(each for each in result.findings if each not in covered)
            diagnosis = replace(result.diagnosis, evidence=evidence)
            return replace(result, diagnosis=diagnosis, findings=left, warnings=warnings)
        if result.outcome != "failed" and warnings == result.warnings:
            return result
        used = next(each for each in self.exemptions if each.only is None or any(map(each.covers, result.all_findings)))
        return replace(result, outcome="xfailed", reason=used.reason, warnings=warnings, error=None)


def exemptions_of(test: Test, key: str, values: Mapping[str, Any], settings: Settings) -> list[Exemption]:
    """The config's own, then the project's. `config::valid` reports those that are malformed."""
    if test.id in _NEVER_EXEMPT:
        return []
    own, shared = values.get(key), getattr(settings, key)
    found = [_exemption(name, own[name], (key, name)) for name in test.names if isinstance(own, dict) and name in own]
    return found + [Exemption(name, shared[name]) for name in test.names if name in shared]


def _exemption(name: str, written: Any, at: KeyPath) -> Exemption:
    if not isinstance(written, dict):
        return Exemption(name, str(written), at)
    only = written.get("only")
    return Exemption(name, str(written.get("reason")), at, tuple(map(str, only)) if isinstance(only, list) else None)


def to_paste(test: Test, findings: Sequence[str]) -> list[str]:
    """The lines that tell how to exempt just these findings."""
    if not findings or test.check.stage == "config":
        return []
    if len(findings) > _MOST_TO_PASTE:
        return [f"If all {len(findings)} findings are meant, run with --noether-accept."]
    entry = yaml.safe_dump(
        {"reason": "WHY", "only": list(findings)}, default_flow_style=True, sort_keys=False, width=2**30
    )
    return ["If it is meant, add under expected_failures:", f"  {redacted(test.id)}: {entry.strip()}"]


def is_stage_skipped(stage: str, values: Mapping[str, Any], settings: Settings) -> bool:
    return stage in (values.get("skip") or {}) or stage in settings.skip


def check_config_exemptions(values: Mapping[str, Any], plan: Plan) -> None:
    known = {name for test in plan.tests for name in test.names} - set(_NEVER_EXEMPT)
    for key in KEYS:
        reasons = values.get(key) or {}
        if not isinstance(reasons, dict):
            hint = "Write one line for each, as in `trainer::gradient_coverage: the head is trained later`."
            raise ConfigError(f"{key} must map each check to a reason", at=(key,), hint=hint)
        for name, written in reasons.items():
            if name not in known:
                namesakes = [full for full in known if _without_stage(full) == _without_stage(str(name))]
                nearest = did_you_mean(name, namesakes or known)
                raise ConfigError(f"this config has no check {name!r} to exempt", at=(key, name), hint=nearest)
            _check_entry(written if isinstance(written, dict) else {"reason": written}, key, name)


def _without_stage(name: str) -> str:
    return name.partition("::")[2] or name


def _check_entry(entry: dict[str, Any], key: str, name: str) -> None:
    keys = ("reason",) if key == "skip" else ("reason", "only")
    for other in (each for each in entry if each not in keys):
        raise ConfigError(f"an entry of {key} has no {other!r}", at=(key, name, other), hint=did_you_mean(other, keys))
    if not isinstance(reason := entry.get("reason"), str) or not reason.strip():
        raise ConfigError(f"the exemption of {name} gives no reason", at=(key, name))
    only = entry.get("only", ["*"])
    if not (isinstance(only, list) and only and all(isinstance(each, str | int) for each in only)):
        hint = "Write it as in `only: [encoder.pooler.*]`."
        raise ConfigError("`only` must list the findings that are exempt", at=(key, name, "only"), hint=hint)


def check_project_exemptions(settings: Settings, checks: Iterable[Check]) -> None:
    known = {name for check in checks for name in (check.id, check.stage)} - set(_NEVER_EXEMPT)
    for key in KEYS:
        for name in getattr(settings, key):
            if name.partition("[")[0] not in known:
                raise NoetherError(f"noether_{key} names no check: {name!r}", hint=did_you_mean(name, known))

"""The doctor's checks in their order, what each found, and how that is shown."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from typing import Any

from policy.base.errors import PacelineError
from policy.base.redaction import redact

ANOTHER_ENGINE = "Use the versions in constraints.txt. If it still fails, use rollout.engine=jax or report this output."
WRONG_KERNEL = "Use the versions in constraints.txt. If it still fails, do not train: report this output."
CHECKS = {
    "versions": "Install with `pip install -c constraints.txt`, or build the image again.",
    "tokens": "Set it in the driver's environment. On GKE, add it to the Secret that --secret names.",
    "output folder": "Set output_dir to a folder or a gs:// path that the driver can write.",
    "cluster": "Check RAY_ADDRESS and Ray's token. Ray's own logs are in /tmp/ray/session_latest/logs.",
    "plan": "`paceline plan` with the same settings shows the layout.",
    "hosts": "Check that the hosts can start, and that no other job holds them.",
    "object store": "Give Ray a larger store, as described.",
    "host versions": "Install the same packages on every host, or give all pods the same image.",
    "chips": "Check that no other process holds the chips. On a divided TPU host, try cluster.placement=fused.",
    "collectives": "Check that the learner's hosts can reach each other. A faulty link needs another slice.",
    "attention kernel": WRONG_KERNEL,
    "experts": WRONG_KERNEL,
    "start": "If memory ran out, lower learner.micro_batch_tokens or rollout.vllm_memory_fraction.",
    "teacher": "If memory ran out, raise cluster.teacher_chips. Otherwise do not train: report this output.",
    "weight sync": ANOTHER_ENGINE,
    "engine": ANOTHER_ENGINE,
    "engine after a swap": ANOTHER_ENGINE,
    "engine after a preemption": ANOTHER_ENGINE,
    "full batches": "If memory ran out, lower rollout.concurrent_episodes or learner.micro_batch_tokens.",
    "checkpoint": "Set output_dir to a gs:// path, or to a volume that every learner host can write at the same place.",
}
"""Each check's name, and the way out if it fails."""
FOR_SOME_MODELS = {"experts", "teacher"}
"""These checks are listed only once they have been made."""


class Halted(Exception):
    """A check has failed that the later ones depend on."""


@dataclass
class Finding:
    name: str
    ok: bool | None = None
    """None if the check was not reached."""
    figure: str = ""
    advice: str | None = None


class Findings:
    """Prints each line as soon as it is known, since a later check may take minutes."""

    def __init__(self) -> None:
        self._findings = {name: Finding(name) for name in CHECKS if name not in FOR_SOME_MODELS}
        self.about: dict[str, Any] = {}
        """What was examined, for a bug report."""
        self.rates: dict[str, float] = {}

    @property
    def ok(self) -> bool:
        return all(finding.ok for finding in self._findings.values())

    @contextmanager
    def check(self, name: str, *, needed: bool = False) -> Iterator[Finding]:
        """The body sets the figure, and fails by raising. If the check is `needed` by later ones, a failure halts."""
        finding, halts = self._findings.setdefault(name, Finding(name)), False
        try:
            yield finding
            finding.ok = True
        except Exception as error:
            # The doctor's job is to report a fault, whatever it is. After an unforeseen one, an actor may be gone.
            foreseen = isinstance(error, PacelineError)
            halts = needed or not foreseen
            finding.ok, finding.advice = False, CHECKS[name]
            finding.figure = str(error) if foreseen else f"{type(error).__name__}: {error}"
        finding.figure = redact(" ".join(finding.figure.split()))
        print(f"{'passed' if finding.ok else 'FAILED':<8}{name:<27}{finding.figure}", flush=True)
        if finding.advice:
            print(f"{'':<35}{finding.advice}", flush=True)
        if halts:
            raise Halted

    def summary(self) -> str:
        findings, lines = self._findings.values(), []
        if not_reached := [finding.name for finding in findings if finding.ok is None]:
            lines.append(f"Not tried, because of a failure above: {', '.join(not_reached)}.")
        if self.rates:
            lines += [
                f"Rates, with {self.about['layers_tried']} of the model's {self.about['layers']} layers:",
                f"  sampling     {self.rates['sampled_tokens_per_s']:,.0f} tokens a second, on all samplers",
                f"  learning     {self.rates['learned_tokens_per_s']:,.0f} tokens a second",
                f"  weight sync  {self.rates['sync_bytes_per_s'] / 1e6:,.1f} MB a second",
            ]
        failed = [finding.name for finding in findings if finding.ok is False]
        lines.append(f"All {len(findings)} checks passed." if self.ok else f"Failed: {', '.join(failed)}.")
        return "\n".join(["", *lines])

    def as_record(self) -> dict[str, Any]:
        checks = [asdict(finding) for finding in self._findings.values()]
        return {"ok": self.ok, "checks": checks, "rates": self.rates, **self.about}

"""`learn --require`: whether a new policy may be written, perhaps in the place of its baseline."""

import math
from dataclasses import dataclass, replace
from pathlib import Path

from reweigh._support.documents import Document
from reweigh.data.log import BanditLog, header_of, with_header
from reweigh.evaluation._estimate import Estimate
from reweigh.pipeline.catalog import is_champion
from reweigh.pipeline.job import Job
from reweigh.pipeline.options import Options, Step
from reweigh.pipeline.verdict import WINS
from reweigh.policy.learned import LearnedPolicy

# "ship" is what "better" is called where there are guardrails. Any other verdict is below these.
_AT_LEAST = {"undecided": ("undecided", *WINS)} | dict.fromkeys(WINS, WINS)


@dataclass(frozen=True)
class Gate:
    """With no `required` verdict, it lets every policy through."""

    required: str | None
    out: Path
    holds_champion: bool  # `out` is the baseline too
    is_first_night: bool  # and is not there yet

    @classmethod
    def of(cls, required: str | None, out: Path, options: Options) -> "Gate":
        if required is None:
            return cls(None, out, False, False)
        if required.lower() not in _AT_LEAST:
            raise ValueError(
                "--require takes better (or ship, which is the same), or else undecided for a "
                f"policy that is not shown to be worse. It cannot be {required!r}"
            )
        if options["holdout"] == 0:
            raise ValueError(
                "--require needs a verdict, and --holdout 0 gives none. With --holdout rolling the "
                "policy also learns from every round"
            )
        holds_champion = is_champion(options["baseline"], out)
        return cls(required.lower(), out, holds_champion, holds_champion and not out.exists())

    def job(self, options: Options) -> Job:
        """A champion is judged on its units' later rounds too, or a shop's regulars would be lost.

        That can only flatter it, and so make it harder to replace.
        """
        if self.is_first_night:
            options = Options(Step.JOB, options.config(Step.JOB) | {"baseline": "logger"})
        job = Job.of(options)
        if not (self.holds_champion and isinstance(own := job.judging.baseline, LearnedPolicy)):
            return job
        own = replace(own, lineage=replace(own.lineage, units=own.lineage.units[:0]))
        return replace(job, judging=replace(job.judging, baseline=own))

    def watching(self, log: BanditLog) -> BanditLog:
        """A champion is challenged night after night, so its log is judged as one that grows."""
        if not self.holds_champion:
            return log
        note = f"There is no {self.out} yet, so the baseline is the logger."
        notes = (*header_of(log).notes, *[note] * self.is_first_night)
        return with_header(log, growing=True, notes=notes)

    def objection(self, lead: Estimate | None) -> str | None:
        """Why the policy may not be written."""
        if self.required is None:
            return None
        if lead is None or not (lead.valid and math.isfinite(lead.lower)):
            return "this log gives no verdict"
        if doubts := [str(each) for each in lead.guardrails if each.status != "holds"]:
            return "the guardrail " + ", and ".join(doubts)
        if lead.verdict not in _AT_LEAST[self.required]:
            return f"the verdict is {lead.verdict}"
        return None

    def summary(self, objection: str | None) -> Document:
        return {"require": self.required, "written": objection is None, "objection": objection}

    def sentences(self, objection: str | None) -> list[str]:
        if self.required is None:
            return []
        if objection is None:
            done = "replaces the baseline in" if self.holds_champion else "is in"
            done = "is the first in" if self.is_first_night else done
            return [f"--require {self.required} is met, and the new policy {done} {self.out}."]
        left = "is left as it was" if self.out.exists() else "is not written"
        return [f"--require {self.required} is not met, since {objection}. So {self.out} {left}."]

"""A kind of problem, whose wording is written once for every place that meets it."""

from dataclasses import dataclass, replace

from moorage.core.findings import Category, Finding, MoorageError, Severity


@dataclass(frozen=True, slots=True)
class Problem:
    """`message` and `fix` are format strings over the facts of one occurrence.

    `about` and `remedy` say the same without facts, for the problem's page and for a log that
    gives none. Each is needed only where its format string has a field. Several wordings may share
    a code; then the one with an `about` has the page.
    """

    code: str
    category: Category
    message: str
    fix: str
    severity: Severity = "error"
    about: str = ""
    remedy: str = ""

    @property
    def general_cause(self) -> str:
        return self.about or self.message.format()

    @property
    def general_fix(self) -> str:
        return self.remedy or self.fix.format()

    def variant(
        self, *, message: str = "", fix: str = "", severity: Severity | None = None
    ) -> "Problem":
        """Another wording of the same code, which leaves the page to this one."""
        message, fix, severity = message or self.message, fix or self.fix, severity or self.severity
        return replace(self, message=message, fix=fix, severity=severity, about="", remedy="")

    def finding(self, at: object = None, **facts: object) -> Finding:
        return Finding(
            self.code,
            self.category,
            self.severity,
            self.message.format(**facts),
            self.fix.format(**facts),
            None if at is None else str(at),
        )

    def error(self, at: object = None, **facts: object) -> MoorageError:
        return MoorageError(self.finding(at, **facts))

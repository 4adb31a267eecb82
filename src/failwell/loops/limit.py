"""When a loop's failures stop being bad items and become an outage."""

from dataclasses import dataclass

IN_A_ROW = 20


@dataclass(frozen=True)
class Limit:
    count: int | None = None
    share: float | None = None

    @classmethod
    def of(cls, value: float | str | None) -> "Limit":
        if value is None:
            return cls()
        text = str(value).strip().replace("_", "")
        try:
            if text.endswith("%"):
                number: float = float(text[:-1]) / 100
            elif text.isdigit():
                return cls(count=int(text))
            else:
                number = float(text)
            if 0 <= number <= 1:
                return cls(share=number)
            if number > 1 and not text.endswith("%"):
                if number == float("inf"):
                    return cls(share=1)
                if number.is_integer():
                    return cls(count=int(number))
        except ValueError:
            pass
        raise ValueError(
            f"max_failures is {value!r}. Give a count such as 50, or a share such as 0.1."
        )

    def exceeded(
        self, failed: int, again: int, good: int, in_a_row: int, size: int | None, over: bool
    ) -> str:
        """Why the loop must fail; empty if it may go on. ``size`` is its length, where known.

        ``again`` items had failed before a resume too, and are not among ``failed``.
        """
        if self.count is not None:
            return (
                f"{failed} items failed, over max_failures={self.count}"
                if failed > self.count
                else ""
            )
        if self.share is not None:
            return self._share_exceeded(self.share, failed, failed + again + good, size, over)
        advice = "which looks like an outage (max_failures changes this rule)"
        if in_a_row >= IN_A_ROW:
            return f"{in_a_row} items failed in a row, {advice}"
        # This holds up no item, and the workflow must not go on with nothing done.
        if over and (failed or again) and not good:
            return f"{failed + again} items failed and none succeeded, {advice}"
        return ""

    @staticmethod
    def _share_exceeded(share: float, failed: int, seen: int, size: int | None, over: bool) -> str:
        # Of a loop of unknown length, a few early failures say nothing yet.
        total = seen if over or size is None else size
        if failed > share * total + 1e-9 and (
            over or size is not None or failed >= IN_A_ROW or not share
        ):
            return f"{failed} of {total} items failed, over max_failures={share:g}"
        return ""

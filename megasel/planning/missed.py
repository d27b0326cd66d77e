"""How much more a stage holds than the model of memory says, from its measurements."""

from dataclasses import dataclass, field


@dataclass
class MissedMemory:
    """Live bytes are read between iterations, when only weights and state should be there."""

    live_bytes: int = 0
    _bytes: int = 0
    # What the last two iterations left behind.
    _growths: tuple[int, int] = (0, 0)
    _highest: dict[str, int] = field(default_factory=dict)

    @property
    def bytes(self) -> int:
        """Expected in the next iteration. Growth that repeats is a leak, and will go on."""
        return max(0, self._bytes) + max(0, min(self._growths))

    def after_iteration(self, excess: int, live_bytes: int) -> None:
        """`excess` is the measured peak less the predicted one."""
        self._growths = self._growths[1], live_bytes - self.live_bytes
        self._update(excess, live_bytes)

    def after(self, phase: str, peak_bytes: int, excess: int, live_bytes: int) -> None:
        """For evaluation or saving. A leaner plan may not lower their peak, so when one comes
        again, it is charged only for what it takes beyond its highest so far.
        """
        highest = self._highest.get(phase, 0)
        self._highest[phase] = max(highest, peak_bytes)
        self._update(min(excess, peak_bytes - highest) if highest else excess, live_bytes)

    def _update(self, excess: int, live_bytes: int) -> None:
        # What was allocated after the peak, such as by the optimizer, will be in the next one.
        self._bytes = max(excess, self._bytes + live_bytes - self.live_bytes)
        self.live_bytes = live_bytes

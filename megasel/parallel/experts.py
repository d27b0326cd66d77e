"""How the ranks of a pipeline stage divide the experts among them."""

from dataclasses import dataclass, field

from megasel.parallel.group import Group
from megasel.parallel.layout import Layout


@dataclass(frozen=True)
class ExpertParallel:
    """The ranks that hold one copy of all experts between them.

    Tensor parallelism cuts an expert's inner channels into *slices*. Each slice is an MLP of its
    own, and their results add up to the expert's. A token is therefore simply sent to all slices,
    which lie on neighbouring ranks.
    """

    group: Group = field(default_factory=Group)
    slices: int = 1
    # Whether rows travel as if the router were nearly even, whatever it has chosen. The results are
    # then wrong, but a part that is traced or timed does the same work every time.
    assumes_routing: bool = False

    def own_experts(self, experts: int) -> range:
        """Return the experts of which this rank holds a slice."""
        count = experts * self.slices // self.group.size
        first = self.group.rank // self.slices * count
        return range(first, first + count)

    def layout(self, experts: int, sections: int, width: int, *columns: int) -> Layout:
        """Return the layout of a weight with `sections` times `width` rows for each expert.

        The sections are the gate and the value of a gated MLP. A slice has its part of each.
        """
        shape = (experts * sections * width, *columns)
        own = self.own_experts(experts)
        own_sections = range(own.start * sections, own.stop * sections)
        if self.slices == 1:
            return Layout(shape, 0, ((own_sections.start * width, len(own_sections) * width),))
        length = width // self.slices
        offset = self.group.rank % self.slices * length
        return Layout(shape, 0, tuple((each * width + offset, length) for each in own_sections))

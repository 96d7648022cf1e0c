"""The values of a sparse tensor that was built from a `Parameter`, with indices that are unsorted or repeat."""

from typing import NamedTuple

from torch import Tensor

from pyhybrid._engine import lookup
from pyhybrid._engine.aggregate import aggregate
from pyhybrid._planning.equations import letters
from pyhybrid._planning.structures import Pattern


class Unsorted(NamedTuple):
    """A parameter with one row for each entry of a raw listing, and the reduction that merges its duplicates.

    An optimiser or `load_state_dict` writes to the parameter, so a sorted copy would go stale.
    """

    listing: Pattern
    parameter: Tensor
    reduction: str

    def sorted_values(self, pattern: Pattern) -> Tensor:
        """Return the parameter's present values on `pattern`, the listing's sorted and distinct entries."""
        labels = letters(len(pattern.shape))
        plan = lookup.plan_onto(f"{labels}->{labels}", pattern, self.listing)
        return aggregate(plan, self.parameter, self.reduction)

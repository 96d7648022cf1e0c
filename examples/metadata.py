"""Keep each tensor's metadata through stacking, arithmetic, reordering and saving."""

import io

import torch

from pyhybrid import SparseTensor


class Rainfall(SparseTensor):
    """A week's rain at one gauge, stored for the wet days only."""

    def __init__(self, gauge: str, days: list[int], amounts: list[float], site: str) -> None:
        super().__init__([days], amounts, (7,), attrs={"site": site, "year": 2024})
        self.gauge = gauge


def main() -> None:
    """Stack two tensors, work on the stack, and take it apart."""
    weeks = torch.stack([Rainfall("A1", [0, 4], [2.0, 6.0], "north"), Rainfall("B2", [3], [5.0], "south")])
    print("shared:", weeks.attrs)

    shares = (weeks / weeks.sum(1, keepdim=True))[[1, 0]]
    for week in shares.unbind():
        print(type(week).__name__, week.gauge, week.attrs["site"], week.values.tolist())

    file = io.BytesIO()
    torch.save(shares, file)
    file.seek(0)
    with torch.serialization.safe_globals([Rainfall]):
        print("loaded:", torch.load(file)[0].attrs)


if __name__ == "__main__":
    main()

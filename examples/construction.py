"""Build sparse and masked tensors, and see what a mix-up of the index layout looks like."""

from pyhybrid import InputError, MaskedTensor, SparseTensor


def main() -> None:
    """Build one matrix from both layouts, make two mistakes, and pad a ragged batch."""
    points, values = [[0, 3], [1, 0], [1, 2]], [5.0, 6.0, 7.0]
    by_point = SparseTensor.from_points(points, values, (2, 4))
    by_dim = SparseTensor([[0, 1, 1], [3, 0, 2]], values, (2, 4))
    print(by_point)
    print("both layouts agree:", bool((by_point.to_dense() == by_dim.to_dense()).all()))

    try:
        SparseTensor(points, values, (2, 4))
    except InputError as error:
        print("points as indices:", error)
    try:
        SparseTensor.from_points(points, values, (4,))
    except InputError as error:
        print("a short shape:", error)

    ragged = MaskedTensor.from_list([[1.0, 2.0, 6.0], [5.0]])
    print("mask:", ragged.mask.tolist())
    print("means:", ragged.mean(1).data.tolist())
    print("from lengths:", MaskedTensor.from_lengths([[1, 2, 6], [5, 9, 9]], [3, 1]).data.tolist())


if __name__ == "__main__":
    main()

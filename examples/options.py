"""Types for the examples' command-line options."""

import argparse
import math


def positive(text: str) -> int:
    """Parse an option that counts something."""
    number = int(text)
    if number < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return number


def length(text: str) -> float:
    """Parse an option that measures something, such as a distance or a time."""
    number = float(text)
    if not 0 < number < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a finite number above 0")
    return number


def non_negative(text: str) -> float:
    """Parse an option that weighs something, or with 0 turns it off."""
    number = float(text)
    if not 0 <= number < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a finite number of at least 0")
    return number


def probability(text: str) -> float:
    """Parse the chance of something that must not always happen."""
    number = float(text)
    if not 0 <= number < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of at least 0 and below 1")
    return number

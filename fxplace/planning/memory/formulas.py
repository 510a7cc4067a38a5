"""The ledger's counts in closed form, for choices that must be made before there is a schedule to follow."""


def activation_peak(kept: float, working: float, in_flight: int) -> float:
    """Each micro-batch in flight keeps `kept` bytes for its backward, but for the one that runs and needs `working`."""
    return (in_flight - 1) * kept + working


def borrowed_bytes(nbytes: float, itemsize: int, gradients: int) -> float:
    """What a weight takes on a device that is not its home, and that makes `gradients` terms of its gradient.

    That is a copy, and the gradient. Several terms are summed in at least single precision.
    """
    return nbytes * (1 + (max(1, 4 / itemsize) if gradients > 1 else gradients))


def grown_peak(peak: float, fixed: float, growth: float) -> float:
    """A bound on a simulated peak, of which `fixed` bytes stay, once no tensor has grown more than `growth` times."""
    return fixed + (peak - fixed) * growth

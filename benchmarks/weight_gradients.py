"""One wide layer, which no layer-wise pipeline can divide: its weight gradient on a second device, against not."""

from contenders import PAIR, placed
from rounds import as_text, interleave, speedup
from workloads import build

MICROBATCHES = 4


def main():
    together = {"*": PAIR[0]}
    works = {
        "together": placed(build("wide"), devices=PAIR, placement=together),
        "apart": placed(
            build("wide"), devices=PAIR, placement=together | {"*:weight_grad": PAIR[1]}, microbatches=MICROBATCHES
        ),
    }
    times = interleave(works, rounds=15)
    print(f"Weight gradients on {PAIR[1]}: {as_text(speedup(times['apart'], times['together']))}")


if __name__ == "__main__":
    main()

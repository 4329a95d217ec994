"""FedBuff against FedAvg: the virtual time until the test accuracy on digits reaches a target.

    python benchmarks/time_to_target.py [KEY=VALUE...]

Each tries the same learning rates on seed 0, by validation accuracy. Other seeds give the result.
"""

import logging
import math
import statistics
import sys
import tempfile

import undrift

PROBLEM = ["model=mlp", "model.hidden=64", "clients=20", "clock.spread=1", *sys.argv[1:]]
ROUNDS = {"fedavg": 40, "fedbuff": 160}
RATES, SEEDS, TARGET = (0.1, 0.3, 1.0), (1, 2, 3, 4, 5), 0.9


def time_to_target(strategy: str, rate: float, seed: int, score: str) -> tuple[float, float]:
    """Return the virtual seconds, and the megabytes sent by then."""
    settings = [f"strategy={strategy}", f"rounds={ROUNDS[strategy]}", f"local.lr={rate}"]
    with tempfile.TemporaryDirectory() as folder:
        try:
            lines = undrift.run(*settings, *PROBLEM, seed=seed, out=folder).metrics
        except undrift.RunFailedError:
            lines = []
    sent = 0.0
    for line in lines:
        sent += (line["bytes_up"] + line["bytes_down"]) / 1e6
        # FedBuff has more rounds, and must not gain from more tries at the target.
        is_looked_at = line["round"] % (ROUNDS[strategy] // ROUNDS["fedavg"]) == 0
        if is_looked_at and line[score] >= TARGET:
            return line["virtual_seconds"], sent
    return math.inf, math.inf


def main() -> None:
    logging.basicConfig(level=logging.ERROR)
    times = {}
    for name in ROUNDS:
        rate = min(RATES, key=lambda r: time_to_target(name, r, 0, "val_accuracy"))
        times[name], sent = zip(
            *(time_to_target(name, rate, seed, "test_accuracy") for seed in SEEDS), strict=True
        )
        each = ", ".join(f"{seconds:.2f}" for seconds in times[name])
        print(f"{name} at rate {rate}: {each} s; median {statistics.median(sent):.1f} MB")
    ratios = [ours / theirs for theirs, ours in zip(*times.values(), strict=True)]
    each = ", ".join(f"{ratio:.2f}" for ratio in ratios)
    print(f"FedBuff's share of FedAvg's time: {each}; median {statistics.median(ratios):.2f}")


if __name__ == "__main__":
    main()

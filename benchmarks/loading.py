"""How loading a table grows with its rows, and how long a split and a small prediction take.

python benchmarks/loading.py
"""

import importlib
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

from conf.compose import compose
from task.data.examples import Examples
from task.data.partitions import split_alike, split_rows
from task.loading.data import load_data

COLUMNS = 20


def write_table(path: Path, rows: int) -> None:
    random = np.random.default_rng(0)
    table = np.column_stack([random.normal(size=(rows, COLUMNS)), random.integers(5, size=rows)])
    header = ",".join([*(f"x{n}" for n in range(COLUMNS)), "label"])
    np.savetxt(path, table, "%.5g", ",", header=header, comments="")


def load(path: Path) -> tuple[float, float, float]:
    """Return the seconds, CPU seconds and peak megabytes of a first load, in this process."""
    # Imports are not what is measured, and pyarrow imports pandas when it is first used.
    for module in ("pandas", "task.readers.tables.table", "task.readers.text"):
        importlib.import_module(module)

    config = compose(["task=table", f"task.path={path}"])
    began, used = time.perf_counter(), time.process_time()
    load_data(config.data)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3
    return time.perf_counter() - began, time.process_time() - used, peak


def cpu_seconds(*arguments: str) -> float:
    """Return the median over five fresh processes, after one that leaves the bytecode."""
    each = []
    for _ in range(6):
        before = os.times()
        subprocess.run([sys.executable, *arguments], check=True, capture_output=True)
        each.append(sum(os.times()[2:4]) - sum(before[2:4]))
    return statistics.median(each[1:])


def time_prediction(folder: Path) -> None:
    write_table(table := folder / "small.csv", 300)
    run = [sys.executable, "-m", "undrift", "run", "task=table", f"task.path={table}", "rounds=1"]
    subprocess.run([*run, f"out={folder / 'run'}"], check=True, capture_output=True)
    whole = cpu_seconds("-m", "undrift", "predict", str(folder / "run"), str(table))
    least = cpu_seconds("-c", "import gc; gc.disable(); import torch; gc.freeze()")
    print(f"undrift predict, 300 rows: {whole:.2f} CPU s; importing PyTorch: {least:.2f} CPU s")


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        os.environ["UNDRIFT_CACHE"] = folder
        time_prediction(Path(folder))
        for rows in (50_000, 500_000):
            path = Path(folder, f"{rows}.csv")
            write_table(path, rows)
            with ProcessPoolExecutor(1) as fresh:
                seconds, used, megabytes = fresh.submit(load, path).result()
            print(f"load {rows:>7,} rows: {seconds:5.1f} s, {used:5.1f} CPU s, {megabytes:4.0f} MB")

    train, test = (Examples(np.empty(n), np.arange(n) % 10) for n in (60_000, 10_000))
    for name in ("iid", "dirichlet", "classes", "shards", "quantity"):
        partition, began = compose([f"partition={name}"]).partition, time.perf_counter()
        split_alike(partition, train, split_rows(partition, train, 1000, 0), test, 0)
        print(f"split 60,000 rows over 1,000 clients, {name}: {time.perf_counter() - began:.3f} s")


if __name__ == "__main__":
    main()

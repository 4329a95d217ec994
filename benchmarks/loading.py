"""The time and memory that loading takes, and the time of many sites, a split and a prediction.

python benchmarks/loading.py
"""

import importlib
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from PIL import Image

import undrift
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


def write_images(folder: Path, count: int) -> None:
    for number in range(count):
        (folder / str(number % 2)).mkdir(parents=True, exist_ok=True)
        colour = (number % 256, number // 256 % 256, 0)
        Image.new("RGB", (8, 8), colour).save(folder / str(number % 2) / f"{number}.png")


def load(*settings: str) -> str:
    """Describe the time and the peak memory of a first load, in this process."""
    # Imports are not what is measured, and pyarrow imports pandas when it is first used.
    for module in ("pandas", "task.readers.tables.table", "task.readers.text"):
        importlib.import_module(module)

    config, before = compose(settings), peak_megabytes()
    began, used = time.perf_counter(), time.process_time()
    load_data(config.data)
    return (
        f"{time.perf_counter() - began:5.1f} s, {time.process_time() - used:5.1f} CPU s, "
        f"peak {peak_megabytes():,.0f} MB, of which {before:,.0f} MB before reading"
    )


def peak_megabytes() -> float:
    """Unlike getrusage, this does not count the process that started this one."""
    status = Path("/proc/self/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e6


def load_afresh(*settings: str) -> str:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
        return fresh.submit(load, *settings).result()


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


def time_sites(folder: Path) -> None:
    """Each is a first load. Imports are not counted, since they would flatter the ratio."""
    for count in (3, 40, 400):
        random = np.random.default_rng(count)
        (sites := folder / f"{count} sites").mkdir()
        for site in range(count):
            table = np.column_stack([random.normal(size=(100, 5)), random.integers(2, size=100)])
            np.savetxt(sites / f"{site}.csv", table, "%.3g", ",", header="a,b,c,d,e,y", comments="")
        settings, seconds = ["task=table", f"task.sites={sites}", "task.label=y"], []
        for name, work in (("seen", undrift.describe), ("run", undrift.run)):
            os.environ["UNDRIFT_CACHE"], began = f"{sites} {name} cache", time.process_time()
            work(*settings, rounds=0, out=f"{sites} {name}")
            seconds.append(time.process_time() - began)
        if count > 3:
            print("{} sites: describe {:.2f} CPU s, a run's start {:.2f}".format(count, *seconds))


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        os.environ["UNDRIFT_CACHE"] = folder
        time_sites(Path(folder))
        time_prediction(Path(folder))
        for rows in (50_000, 500_000, 2_400_000):
            write_table(path := Path(folder, f"{rows}.csv"), rows)
            found = load_afresh("task=table", f"task.path={path}")
            print(f"load {rows:>9,} rows, {path.stat().st_size / 1e6:3.0f} MB: {found}")
        write_images(path := Path(folder, "images"), 10_000)
        found = load_afresh("task=image", f"task.path={path}", "task.size=224", "task.channels=3")
        print(f"load 10,000 images, {10_000 * 3 * 224**2 / 1e6:,.0f} MB decoded: {found}")

    train, test = (Examples(np.empty(n), np.arange(n) % 10) for n in (60_000, 10_000))
    for name in ("iid", "dirichlet", "classes", "shards", "quantity"):
        partition, began = compose([f"partition={name}"]).partition, time.perf_counter()
        split_alike(partition, train, split_rows(partition, train, 1000, 0), test, 0)
        print(f"split 60,000 rows over 1,000 clients, {name}: {time.perf_counter() - began:.3f} s")


if __name__ == "__main__":
    main()

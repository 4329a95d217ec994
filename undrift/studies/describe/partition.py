"""`undrift partition`: show and plot a split, and train nothing."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from conf.errors import BadInputError
from conf.schema import Config
from server_app.nodes.participants import Participants
from server_app.startup.simulation import check_data, simulated_split
from server_app.storage.run_folder import RunFolder, new_folder
from task.data.partitions import skew
from task.data.profile import Profile, Variable
from task.loading.data import loading_once
from undrift.report.page import PAGE
from undrift.studies.describe.description import Description
from undrift.studies.describe.pooling import pooled
from undrift.studies.describe.writing import skew_in_words, write_description

LISTED_CLIENTS, LISTED_CLASSES, NAMED_CLASSES = 30, 12, 40


def show_partition(config: Config) -> None:
    folder = RunFolder(config.out or new_folder("partition"))
    folder.refuse_if_taken()
    with loading_once():
        clients = list(range(check_data(config).clients))
        _, participants = simulated_split(config, clients, sites=[])
    counts = np.array(participants.label_counts)
    classes = participants.class_names()
    try:
        folder.write_participants(participants)
        _plot(counts, classes, folder.path / "partition.png")
    except OSError as error:
        raise BadInputError(f"cannot write to {folder.path}: {error.strerror}") from None
    write_description(_described(participants), folder.path, {})

    rows = [["client", "train", "test", *(name[:12] for name in classes[:LISTED_CLASSES])]]
    for client, (own, test) in enumerate(
        zip(counts[:LISTED_CLIENTS], participants.test_label_counts, strict=False)
    ):
        rows.append(
            [*map(str, [participants.name_of(client), own.sum(), sum(test), *own[:LISTED_CLASSES]])]
        )
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    print(*("  ".join(map(str.rjust, row, widths)) for row in rows), sep="\n")
    if len(counts) > LISTED_CLIENTS or len(classes) > LISTED_CLASSES:
        print(f"... of {len(counts)} clients and {len(classes)} classes")
    sizes = counts.sum(1)
    print(
        f"\n{skew_in_words(skew(counts))}"
        f"\nSizes from {sizes.min()} to {sizes.max()}; {np.sum(sizes == 0)} clients are empty"
        f"\nWrote partition.json, partition.png and {PAGE} in {folder.path}"
    )


def _described(participants: Participants) -> Description:
    """Return the clients' training labels, as `describe` has those of sites."""
    classes, clients = participants.class_names(), {}
    for name, own in zip(participants.all_names().values(), participants.label_counts, strict=True):
        counts = {label: float(count) for label, count in zip(classes, own, strict=True) if count}
        label = Variable("training label", True, sum(own), 0, counts)
        clients[name] = Profile(sum(own), sum(own), {"label": label})
    return Description(clients, pooled(clients.values()), len(clients), is_checked=False)


def _plot(counts: np.ndarray, classes: list[str], path: Path) -> None:
    figure = Figure(figsize=(8, 4.5), layout="constrained")
    axes = figure.subplots()
    figure.colorbar(
        axes.imshow(counts.T, aspect="auto", cmap="Blues", vmin=0), label="training rows"
    )
    axes.set(xlabel="client", ylabel="class", title=f"Label skew {skew(counts):.3f}")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    if len(classes) <= NAMED_CLASSES:
        axes.set_yticks(range(len(classes)), [name[:30] for name in classes], parse_math=False)
    figure.savefig(path, dpi=130)

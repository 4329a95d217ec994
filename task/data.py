"""A task's training, validation and test sets, as the seed fixes them."""

import hashlib
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from conf.errors import BadInputError
from conf.schema import Task
from task.cache import load_corpus
from task.examples import Examples, Signature
from task.seeds import stream

TEST_SHARE = 0.2


@dataclass(frozen=True)
class Data:
    train: Examples
    validation: Examples
    test: Examples
    signature: Signature
    tokenizer: str | None
    fingerprint: str

    def with_classes(self, classes: list[str]) -> Self:
        """Renumber the labels to an order that was agreed with other sites."""
        own = self.signature.classes
        return replace(
            self,
            train=self.train.relabel(own, classes),
            validation=self.validation.relabel(own, classes),
            test=self.test.relabel(own, classes),
            signature=self.signature.model_copy(update={"classes": classes}),
        )


def load_data(task: Task, seed: int) -> Data:
    corpus = load_corpus(task)
    train, test = corpus.train, corpus.test
    if test is None:
        train, test = _hold_out(train, TEST_SHARE, stream(seed, "test"))
    train, validation = _hold_out(train, task.validation, stream(seed, "validation"))
    if not len(train):
        raise BadInputError(
            f"none of the {len(corpus.train)} rows is left for training; "
            "add data or lower task.validation"
        )
    digest = hashlib.sha256(corpus.signature.model_dump_json().encode())
    for examples in (train, validation, test):
        for array in vars(examples).values():
            if array is not None:
                digest.update(array.tobytes())
    return Data(train, validation, test, corpus.signature, corpus.tokenizer, digest.hexdigest())


def _hold_out(
    examples: Examples, share: float, random: np.random.Generator
) -> tuple[Examples, Examples]:
    held, kept = np.split(random.permutation(len(examples)), [round(share * len(examples))])
    return examples.take(np.sort(kept)), examples.take(np.sort(held))

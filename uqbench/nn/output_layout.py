"""How the outputs of a user's model correspond to a task's logits: one output for each class, or for each finding."""

import abc
from collections.abc import Sequence
from typing import ClassVar

import torch
from torch import Tensor

from uqbench.task.geometry import Task
from uqbench.util.errors import UqbenchError


class OutputLayout(abc.ABC):
    """What a user's model must output for `task`, and how that is converted to the task's logits.

    In each method, `class_names` are the names that `--classes` gives the model's outputs, if any.
    """

    output_noun: ClassVar[str]
    """What the outputs stand for, in error messages."""
    logits_per_output: ClassVar[int]
    """How many of the task's logits each output becomes."""
    has_independent_outputs: ClassVar[bool]
    """Whether each output has a sigmoid of its own, so that the model may have outputs that the task does not use."""
    reuses_untrained_head: ClassVar[bool]
    """Whether the last linear layer of a model that is yet to be trained becomes the head, or is replaced."""

    def __init__(self, task: Task) -> None:
        self.output_names = task.names
        self.output_count = task.classes // self.logits_per_output

    @property
    def accepts_single_logit(self) -> bool:
        """Whether one output may stand for two classes, as the logit of the second."""
        return self.output_count == 2 and not self.has_independent_outputs

    @abc.abstractmethod
    def expand_to_logits(self, rows: Tensor) -> Tensor:
        """Convert a linear layer's weight or bias from one row for each output to one for each of the task's logits."""

    def find_output_indices(self, class_names: Sequence[str]) -> list[int]:
        """Return the index among the model's outputs of each of the task's classes or findings."""
        if not class_names:
            return list(range(self.output_count))
        model_names = [name.strip().casefold() for name in class_names]
        task_names = [name.strip().casefold() for name in self.output_names]
        has_valid_count = self.has_independent_outputs or len(model_names) == len(task_names)
        if not has_valid_count or any(model_names.count(name) != 1 for name in task_names):
            raise UqbenchError(
                f"--classes names {', '.join(class_names)}, but the data's classes are {', '.join(self.output_names)}."
            )
        return [model_names.index(name) for name in task_names]

    def get_expected_count(self, class_names: Sequence[str]) -> int:
        """Return the number of outputs that the model must have."""
        return len(class_names) or self.output_count

    def make_count_error(self, actual_count: int, class_names: Sequence[str]) -> UqbenchError:
        """Return the error for a model with `actual_count` outputs instead of the expected number."""
        if class_names:
            return UqbenchError(
                f"The model has {actual_count} outputs, but --classes names {len(class_names)}. Name every output in "
                "order, including those that the data lack."
            )
        return UqbenchError(
            f"The model has {actual_count} outputs, and the data have {self.output_count} {self.output_noun}."
        )


class MulticlassLayout(OutputLayout):
    """One output for each class, under one softmax."""

    output_noun = "classes"
    logits_per_output = 1
    has_independent_outputs = False
    reuses_untrained_head = True

    def expand_to_logits(self, rows: Tensor) -> Tensor:
        return rows


class MultilabelLayout(OutputLayout):
    """One output for each finding, which becomes two logits: for absent, and then for present."""

    output_noun = "findings"
    logits_per_output = 2
    has_independent_outputs = True
    reuses_untrained_head = False

    def expand_to_logits(self, rows: Tensor) -> Tensor:
        # The softmax of each pair is the sigmoid of the output.
        return torch.stack([-rows, rows], 1).flatten(0, 1) / 2


def select_output_layout(task: Task) -> OutputLayout:
    """Return the layout of a model's outputs for `task`."""
    return MultilabelLayout(task) if task.findings else MulticlassLayout(task)

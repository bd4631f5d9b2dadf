"""How `reproduce` shrinks a batch. tests/measure/test_instances.py runs it for real."""

import pytest

from bf16lab import published
from bf16lab.core.errors import TooLargeError, TrialError, WorkerKilledError


@pytest.mark.parametrize(
    ("error", "batches"),
    [
        (WorkerKilledError("Gone."), [8, 4, 2, 1]),
        (TooLargeError("Too large.", fits=2), [8, 2]),
        (TrialError("It probably ran out of memory: try a smaller batch."), [8]),
    ],
)
def test_only_a_lack_of_memory_leads_to_a_smaller_batch(error, batches, monkeypatch):
    tried = []

    def fail(batch, *_, **__):
        tried.append(batch)
        raise error

    monkeypatch.setattr(published, "compare", fail)
    assert published._compare_largest_fitting(8, lambda batch: batch, []) == str(error)
    assert tried == batches

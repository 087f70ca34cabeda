"""Calls that would lose data raise, and a collective that raises on one member fails on all."""

import pytest
from jobs import job


@pytest.mark.parametrize("space", ["host", "device"])
def test_nothing_is_lost(space):
    job(2, "losses", space).succeeded().said_times(2, "is done")


def test_one_member_refuses():
    job(3, "refusals", "host").succeeded().said_times(3, "is done")


@pytest.mark.parametrize("mistake", ["op", "buffer", "overlap", "stream"])
def test_one_member_refuses_on_a_stream(mistake):
    outcome = job(2, "refusals", "stream", mistake).ended_with(1).said("PE 0 has caught")
    outcome.said("a collective with invalid arguments", "reduce").said_times(0, "total is [")


def test_a_collective_in_a_signal_handler():
    outcome = job(2, "refusals", "handler").ended_with(1)
    outcome.said("PE 0: a signal handler called sync_all", "another collective of the same team")

"""The proof that a job's processes cannot wait for each other for ever."""

import pytest
import torch
from torch import nn

import partitioner
from partitioner import Layout
from partitioner.passes.parallel import deadlock
from partitioner.passes.parallel.deadlock import COLLECTIVE, FLUSH, RECEIVE, SEND, Talk, prove
from partitioner.passes.schedule.verify import ScheduleError
from support import jobs


def talk(kind, peer, channel="pipeline", nbytes=8):
    return Talk(kind, channel, (peer,), nbytes, where="a weight")


def test_two_sends_before_their_receives_hold_up_one_channel_but_not_two():
    with pytest.raises(ScheduleError, match="process 0 sends to 1 for a weight; process 1 sends to 0"):
        prove({rank: [talk(SEND, 1 - rank), talk(RECEIVE, 1 - rank)] for rank in (0, 1)})
    prove(
        {rank: [talk(SEND, 1 - rank, f"from {rank}"), talk(RECEIVE, 1 - rank, f"from {1 - rank}")] for rank in (0, 1)}
    )


def test_a_process_stands_still_at_a_flush_and_at_a_collective():
    late = [talk(COLLECTIVE, 0, "tensor"), talk(RECEIVE, 0)]
    prove({0: [talk(SEND, 1), talk(COLLECTIVE, 1, "tensor"), Talk(FLUSH)], 1: late})
    with pytest.raises(ScheduleError, match="process 1 joins 0"):
        prove({0: [talk(SEND, 1), Talk(FLUSH), talk(COLLECTIVE, 1, "tensor")], 1: late})


def test_both_ends_of_a_message_have_one_size():
    with pytest.raises(ScheduleError, match="bytes at one end"):
        prove({0: [talk(SEND, 1)], 1: [talk(RECEIVE, 0, nbytes=4)]})


def talks_with_a_tied_weight(layout):
    proved = []
    partitioner.driver.job.process.prove = lambda talks: (proved.append(talks), deadlock.prove(talks))
    model = nn.Sequential(nn.Embedding(96, 32), *(nn.Linear(32, 32) for _ in range(8)), nn.Linear(32, 96))
    model[-1].weight = model[0].weight
    optimizer = jobs.adamw(model.parameters())

    @partitioner.compile(device="virtual", layout=layout)
    def step(tokens):
        for part in tokens.chunk(4):
            model(part).square().mean().backward()
        optimizer.step()

    step(torch.randint(96, (8, 5)))
    return proved


def test_a_real_job_is_proved_and_would_not_be_if_both_stages_sent_their_tied_gradient_first():
    (talks,), _ = jobs.run(Layout(pipeline=2), talks_with_a_tied_weight)
    first, second = (i for i, each in enumerate(talks[1]) if each.nbytes == 96 * 32 * 4)
    assert (talks[1][first].kind, talks[1][second].kind) == (RECEIVE, SEND)
    talks[1][first], talks[1][second] = talks[1][second], talks[1][first]
    with pytest.raises(ScheduleError, match=r"process 0 sends to 1 .*process 1 sends to 0"):
        prove(talks)

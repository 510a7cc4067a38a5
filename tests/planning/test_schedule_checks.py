"""The verifier passes real schedules, and catches each kind of fault."""

import pytest

import fxplace
from fxplace.planning.schedule.instructions import Instruction, Ticket
from fxplace.planning.schedule.unroll import Buffer, TaskInstance
from fxplace.planning.schedule.verify import ScheduleError, verify_schedule
from tests.support import harness

A, B, C = (f"rank:{rank}/cpu" for rank in range(3))


def message(number, source, target):
    """Its send and its receive."""
    run = TaskInstance("copy", number, None, target, [Buffer(number, None, source)], [Buffer(number, None, target)])
    return Instruction("send", source, run), Instruction("receive", target, run)


def task(number, device, reads=(), writes=()):
    return Instruction("run", device, TaskInstance("compute", number, None, device), list(reads), list(writes))


def verify(*instructions):
    verify_schedule([[]], [instructions])


def test_a_crossed_message_order():
    (send_1, receive_1), (send_2, receive_2) = message(1, A, B), message(2, A, B)
    verify(send_1, send_2, receive_1, receive_2)
    with pytest.raises(ScheduleError, match="ranks 0 and 1 start their exchanges in different orders"):
        verify(send_1, send_2, receive_2, receive_1)


def test_two_ranks_that_both_send_first():
    (send_1, receive_1), (send_2, receive_2) = message(1, A, B), message(2, B, A)
    with pytest.raises(ScheduleError, match="different orders"):
        verify(send_1, send_2, receive_1, receive_2)


def test_a_ring_deadlocks_although_every_pair_agrees():
    ring = [message(1, A, B), message(2, B, C), message(3, C, A)]
    verify(*(instruction for pair in ring for instruction in pair))
    with pytest.raises(ScheduleError, match="ranks 0 and 1 and 2 start their exchanges in different orders"):
        verify(*(send for send, _ in ring), *(receive for _, receive in ring))


def test_a_read_before_its_write_deadlocks():
    value = Buffer(0, None, A)
    with pytest.raises(ScheduleError, match="deadlocks"):
        verify(task(1, A, reads=[value]), task(0, A, writes=[value]))


def test_a_send_that_nobody_receives():
    with pytest.raises(ScheduleError, match="has no partner"):
        verify(message(1, A, B)[0])


def test_workers_of_one_rank_must_take_turns():
    (send_1, receive_1), (send_2, receive_2) = message(1, f"{A}:0", B), message(2, f"{A}:1", B)
    with pytest.raises(ScheduleError, match="out of turn"):
        verify(send_1, receive_1, send_2, receive_2)
    send_1.signals = send_2.after = [Ticket(0, "turn")]
    verify(send_1, receive_1, send_2, receive_2)


@pytest.mark.parametrize(("reader", "fault"), [(B, "from another process"), (f"{A}:1", "from another device")])
def test_a_read_without_a_copy(reader, fault):
    value = Buffer(0, None, A)
    with pytest.raises(ScheduleError, match=fault):
        verify(task(0, A, writes=[value]), task(1, reader, reads=[value]))


def test_a_second_write():
    value = Buffer(0, None, A)
    with pytest.raises(ScheduleError, match="a second time"):
        verify(task(0, A, writes=[value]), task(1, A, writes=[value]))


@pytest.mark.parametrize("schedule", harness.SCHEDULES)
def test_a_real_schedule_passes_until_two_receives_change_places(schedule):
    devices = [f"rank:{rank}/cuda:{index}" for rank in range(3) for index in range(2)]
    step = fxplace.compile(
        harness.training(harness.mlp(6, 8, 8, 3), harness.regression).step,
        devices=devices,
        placement={"*": devices[3:], "0-1": devices[:3]},
        microbatches=6,
        schedule=schedule,
        cost_model=harness.COSTS,
    )
    simulation = step.plan(*harness.random_batches((12, 6), (12, 3))[0])._compiled_plan.simulation
    verify_schedule(simulation.loads, simulation.instructions)
    instructions = simulation.instructions[0]
    route = ("receive", devices[0], devices[3])
    first, second, *_ = (
        position
        for position, instruction in enumerate(instructions)
        if instruction.instance.is_copy and (instruction.verb, instruction.instance.source, instruction.device) == route
    )
    instructions[first], instructions[second] = instructions[second], instructions[first]
    with pytest.raises(ScheduleError):
        verify_schedule(simulation.loads, simulation.instructions)

"""Reads whole answers from a `Service`, calmly or through faults."""

import asyncio

from msgspec.structs import replace


async def answers(service, requests):
    streams = await service.open(requests)
    return [[replace(update, trace=None) async for updates in stream for update in updates] for stream in streams]


async def until_preempted(driver, check_answers):
    """Returns the status. On a busy machine, a round's streams may end before the pool fills."""
    for _ in range(10):
        await check_answers()
        status = await driver.status()
        if any(worker["preemptions"] for worker in status["workers"]):
            return status
    raise AssertionError("the pool never filled")


async def check_through_preemption_and_a_kill(driver, leaders, requests, expected):
    """For a split cluster with small pools, whose decode worker this stops."""

    async def check_answers():
        assert await answers(driver, requests) == expected

    status = await until_preempted(driver, check_answers)
    assert status["totals"]["blocks_moved"] and status["totals"]["cached_tokens"]
    await check_through_a_kill(driver, leaders, requests, expected)


async def check_through_a_kill(driver, leaders, requests, expected):
    status = await driver.status()
    again = asyncio.ensure_future(answers(driver, requests))
    while (await driver.status())["totals"]["output_tokens"] < status["totals"]["output_tokens"] + 20:
        await asyncio.sleep(0)
    leaders[next(worker["id"] for worker in status["workers"] if worker["role"] == "decode")].stop()
    assert await again == expected
    assert (await driver.status())["totals"]["replays"]

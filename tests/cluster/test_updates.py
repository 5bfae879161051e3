"""The way of an update: packed in a worker's report, and queued for its reader."""

import asyncio

import pytest

from kvbaton.cluster.messages import Decoded, Produced, Received, pack
from kvbaton.cluster.updates import UpdateQueue, next_update
from kvbaton.engine.request import Finish, Logprobs, Update


def test_packing_keeps_the_order_and_whatever_is_more_than_a_token():
    scored = Produced(1, Update(7, Logprobs(-1.0, ())))
    last = Produced(2, Update(9, finish=Finish.LENGTH))
    events = [Produced(1, Update(0)), Produced(2, Update(6)), scored, Received(3, True), Produced(2, Update(8)), last]
    assert pack(events) == [Decoded([1, 2], [0, 6]), scored, Received(3, True), Decoded([2], [8]), last]


def test_a_follower_s_fault_is_its_own_and_what_it_left_waits():
    async def check():
        queue = UpdateQueue(close=lambda: None)
        following = asyncio.create_task(queue.follow(lambda update: 1 / update.token_id))
        await asyncio.sleep(0)
        for token_id in (1, 0, 2, 3):
            queue.put(Update(token_id))
        with pytest.raises(ZeroDivisionError):
            await following
        assert [await next_update(queue), await next_update(queue)] == [Update(2), Update(3)]

    asyncio.run(check())


def test_an_update_may_come_as_its_follower_is_being_cancelled():
    async def check():
        queue = UpdateQueue(close=lambda: None)
        following = asyncio.create_task(next_update(queue))
        await asyncio.sleep(0)
        following.cancel()
        queue.put(Update(1))
        await asyncio.wait([following])
        assert following.cancelled()

    asyncio.run(check())

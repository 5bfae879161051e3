"""How this project's classes become Ray actors, and how their errors come back."""

from typing import Any

import ray
from ray.exceptions import RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from ...engine.errors import KvbatonError
from .watchdog import Ping

_PING_GROUP = "ping"


def start_actor(actor_class: type, *args: object, **options: Any) -> Any:
    """Start an actor whose `ping` method has a thread to itself. Its constructor must be quick, as pings wait on it."""
    as_actor = ray.remote(concurrency_groups={_PING_GROUP: 1})  # type: ignore[call-overload]
    return as_actor(actor_class).options(**options).remote(*args)


def start_actor_here(actor_class: type, *args: object) -> Any:
    """Start an actor on this process's node, whatever else runs there."""
    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    return start_actor(actor_class, *args, num_cpus=0, scheduling_strategy=here)


def ping_of(actor: Any) -> Ping:
    ping: Ping = actor.ping.options(concurrency_group=_PING_GROUP).remote
    return ping


def cause_of(error: BaseException) -> str:
    """An actor's error without Ray's wrapping. One that we did not raise on purpose keeps its traceback."""
    cause = error.cause if isinstance(error, RayTaskError) else error
    return str(cause if isinstance(cause, KvbatonError) else error)

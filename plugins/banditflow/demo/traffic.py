"""An application, as far as the server can tell."""

import httpx

from banditflow.demo.world import World


def visit(client: httpx.Client, world: World, event_id: str | None = None) -> int:
    """Ask for an action, take it, and report its reward."""
    observation, best = world.arrive()
    decision = (
        client.post("/decide", json={"observation": observation, "event_id": event_id})
        .raise_for_status()
        .json()
    )
    reward = world.pay(str(decision["action"]), best)
    client.post("/reward", json={"event_id": decision["event_id"], "reward": reward}).raise_for_status()
    return reward

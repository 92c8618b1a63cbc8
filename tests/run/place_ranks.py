"""Places three pods of two ranks on the Ray cluster at an address, and prints where they went."""

import asyncio
import json
import sys
import time

import ray

from rljob.cluster import placement
from rljob.cluster.actors import ConsumerActor
from rljob.cluster.ranks import RankGroup
from rljob.cluster.startup import _wait_for_head
from rljob.errors import UserError
from support.tiny import make_spec


async def main():
    _wait_for_head(sys.argv[1], patient=True)
    ray.init(sys.argv[1], _node_ip_address=sys.argv[1].partition(":")[0], log_to_driver=False)
    while len(ray.nodes()) < 2:
        time.sleep(0.2)
    spec = make_spec(consumers={"replicas": 3, "gpus": 2})
    placement.check_room(spec)
    where = placement.Placement(spec, embedded=False, managed=False)
    group, chosen = RankGroup(ConsumerActor, "consumer", where), where.chosen_nodes()["consumer"]
    await group.place(chosen)
    ranks = await group.each("start", ConsumerActor.device_info)
    seen = {"chosen": chosen, "ranks": [(rank.node, rank.devices) for rank in ranks]}
    seen["rendezvous"], _ = await group.actors[0].call(ConsumerActor.open_rendezvous)
    placement.ROOM_SECONDS = 0
    try:
        placement.check_room(make_spec(consumers={"replicas": 2, "gpus": 4}))
    except UserError as error:
        seen["refusal"] = str(error)
    print(json.dumps(seen))


asyncio.run(main())

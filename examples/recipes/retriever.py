"""A tool in verl's style, which asks Search-R1's retrieval server."""

import asyncio
import json
import urllib.request


class Search:
    def __init__(self, config, tool_schema):
        self.config = config
        self.tool_schema = tool_schema

    async def create(self, instance_id=None, **kwargs):
        return instance_id, None

    async def execute(self, instance_id, parameters, **kwargs):
        found = await asyncio.to_thread(self.retrieve, parameters["query_list"])
        return "\n".join(hit["document"]["contents"] for hits in found for hit in hits), 0.0, {}

    async def release(self, instance_id, **kwargs):
        pass

    def retrieve(self, queries):
        body = json.dumps({"queries": queries, "topk": self.config["passages"], "return_scores": True})
        request = urllib.request.Request(self.config["url"], body.encode(), {"Content-Type": "application/json"})
        with urllib.request.urlopen(request, timeout=30) as reply:
            return json.load(reply)["result"]

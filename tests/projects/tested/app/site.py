from contextlib import asynccontextmanager

from langgraph_sdk import get_client
from starlette.applications import Starlette


@asynccontextmanager
async def lifespan(_):
    await get_client().store.put_item(["seeded"], "at-start", {"n": 1})
    yield
    print("the lifespan has ended")


site = Starlette(lifespan=lifespan)

"""A route of the project's own, which makes a thread."""

from fastapi import FastAPI
from langgraph_sdk import get_client

app = FastAPI()


@app.post("/own")
async def own():
    return await get_client().threads.create()

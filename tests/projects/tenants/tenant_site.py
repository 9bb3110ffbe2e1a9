from fastapi import FastAPI, Request
from langgraph_sdk import get_client

app = FastAPI()


@app.middleware("http")
async def stamp(request: Request, call_next):
    response = await call_next(request)
    user = request.scope.get("user")
    response.headers["x-middleware-saw"] = user.identity if user else "nobody"
    return response


@app.get("/mine")
async def mine(request: Request):
    return {"user": request.user.identity, "threads": await get_client().threads.count()}

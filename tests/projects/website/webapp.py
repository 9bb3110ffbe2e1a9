from contextlib import asynccontextmanager

from fastapi import APIRouter, FastAPI, Request, Response, WebSocket
from langgraph_sdk import get_client
from pydantic import BaseModel

client = get_client()


@asynccontextmanager
async def lifespan(app):
    app.state.greeting = "hello"
    yield {"assistants": await client.assistants.count()}


app = FastAPI(lifespan=lifespan)
router = APIRouter()


@app.middleware("http")
async def stamp(request, call_next):
    if "x-banned" in request.headers:
        return Response(status_code=401)
    response = await call_next(request)
    response.headers["x-seen-by"] = request.app.state.greeting
    return response


@router.get("/hello")
async def hello(request: Request):
    return {
        "greeting": request.app.state.greeting,
        "assistants": request.state.assistants,
        "url": str(request.url_for("hello")),
    }


class CreateRun(BaseModel):
    """Named like a model of the server's."""

    distance: int


@router.post("/jog")
async def jog(run: CreateRun):
    return run


@router.get("/info")
async def info():
    return {"owner": "the project"}


@router.post("/hook")
async def hook(request: Request):
    app.state.hooked = (await request.json())["run_id"]


@router.get("/hook")
async def hooked():
    return getattr(app.state, "hooked", None)


@router.websocket("/echo")
async def echo(socket: WebSocket):
    await socket.accept()
    await socket.send_text(await socket.receive_text())
    await socket.close()


app.include_router(router)

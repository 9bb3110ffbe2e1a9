"""What a `langgraph.json` may name besides graphs."""

import string
from contextlib import asynccontextmanager

from fastapi import FastAPI, Request
from langchain_core.embeddings import DeterministicFakeEmbedding
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver

from deerflow.checkpoint import SqlSaver
from deerflow.persistence.database import Database


def letters(texts):
    return [[text.count(letter) for letter in string.ascii_lowercase] for text in texts]


async def async_letters(texts):
    return letters(texts)


model = DeterministicFakeEmbedding(size=26)
number = 7


@asynccontextmanager
async def stock_saver():
    async with AsyncSqliteSaver.from_conn_string("own.db") as saver:
        yield saver
    print("The saver is closed")


@asynccontextmanager
async def complete_saver():
    with Database("sqlite:///complete.db") as database:
        yield SqlSaver(database)


saver_object = InMemorySaver()


def saver_function():
    return InMemorySaver()


async def saver_coroutine():
    return InMemorySaver()


def sync_only_saver():
    return SqliteSaver(None)


app = FastAPI()
calls = []


@app.post("/hook")
async def hook(request: Request):
    calls.append(await request.json())


@app.get("/calls")
async def list_calls():
    return calls

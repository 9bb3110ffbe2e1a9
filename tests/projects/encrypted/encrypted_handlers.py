"""Handlers on a KMS that is a folder. A tenant's file has their keys, the newest first."""

import asyncio
import base64
import json
import os
from pathlib import Path

from cryptography.fernet import Fernet, InvalidToken, MultiFernet
from langgraph_sdk import Encryption
from langgraph_sdk.encryption.types import DecryptResult

encryption = Encryption()
KMS = Path(os.environ["KMS"])


def keys_for(ctx, operation):
    with (KMS / "calls").open("a") as calls:
        print(operation, ctx.metadata["tenant"], file=calls)
    return [*map(Fernet, (KMS / ctx.metadata["tenant"]).read_text().split())]


@encryption.context
async def context(user, ctx):
    return {"tenant": user.tenant} | ctx.metadata


@encryption.encrypt.blob
async def encrypt_blob(ctx, data):
    return keys_for(ctx, "encrypt")[0].encrypt(data)


@encryption.decrypt.blob
async def decrypt_blob(ctx, data):
    keys = keys_for(ctx, "decrypt")
    while (KMS / f"{ctx.metadata['tenant']}.hangs").exists():  # noqa: ASYNC110
        await asyncio.sleep(0.02)
    try:
        return keys[0].decrypt(data)
    except InvalidToken:
        return DecryptResult(MultiFernet(keys).decrypt(data), MultiFernet(keys).rotate(data))


@encryption.encrypt.json
async def encrypt_json(ctx, data):
    return {
        name: base64.b85encode(json.dumps(value).encode()).decode() if name == "secret" else value
        for name, value in data.items()
    }


@encryption.decrypt.json
async def decrypt_json(ctx, data):
    return {
        name: json.loads(base64.b85decode(value)) if name == "secret" else value
        for name, value in data.items()
    }

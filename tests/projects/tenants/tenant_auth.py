"""A bearer token is `pass-for-NAME`. Each user owns what they make, and may share a thread."""

import asyncio
from pathlib import Path

from langgraph_sdk import Auth

auth = Auth()


@auth.authenticate
async def authenticate(authorization, query_params):
    token = query_params.get("token") or authorization.split()[1]
    if not token.startswith("pass-for-"):
        raise Auth.exceptions.HTTPException(401, f"{token} is unknown", {"x-hint": "sign in"})
    name, _, revocation = token.removeprefix("pass-for-").partition("@")
    if revocation and await asyncio.to_thread(Path(revocation).exists):
        raise Auth.exceptions.HTTPException(401, "The token is revoked")
    return {
        "identity": name,
        "permissions": ["admin"] if name == "root" else ["user"],
        "vault_token": f"vault-of-{name}",
    }


@auth.on
async def owned(ctx, value):
    if "admin" in ctx.permissions:
        return True
    value.setdefault("metadata", {})["owner"] = ctx.user.identity
    return {"owner": ctx.user.identity}


@auth.on.threads.read
@auth.on.threads.search
async def owned_or_shared(ctx, value):
    me = ctx.user.identity
    return "admin" in ctx.permissions or {"$or": [{"owner": me}, {"readers": {"$contains": me}}]}


@auth.on.store
async def own_namespace(ctx, value):
    namespace = tuple(value["namespace"] or ())
    if "admin" not in ctx.permissions and namespace[:1] != (ctx.user.identity,):
        value["namespace"] = (ctx.user.identity, *namespace)

"""A bearer token is `pass-for-NAME`. Aegra fills in `owner` by itself, so the key is another."""

from langgraph_sdk import Auth

auth = Auth()


@auth.authenticate
async def authenticate(headers):
    token = headers.get(b"authorization", b"").decode() or headers.get("authorization", "")
    if not token.startswith("Bearer pass-for-"):
        raise Auth.exceptions.HTTPException(401, f"{token} is unknown")
    name = token.removeprefix("Bearer pass-for-")
    return {"identity": name, "permissions": ["admin" if name == "root" else "user"]}


@auth.on
async def owned(ctx, value):
    if "admin" in ctx.permissions:
        return None
    if value.get("metadata") is None:
        value["metadata"] = {}
    value["metadata"]["account"] = ctx.user.identity
    return {"account": ctx.user.identity}


@auth.on.store
async def own_namespace(ctx, value):
    if "admin" not in ctx.permissions:
        value["namespace"] = (ctx.user.identity, *(value.get("namespace") or ()))

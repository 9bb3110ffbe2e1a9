"""A user's name is their token's end, and their tenant is what stands before its first dot."""

from langgraph_sdk import Auth

auth = Auth()


@auth.authenticate
async def authenticate(authorization: str | None):
    if not (name := (authorization or "").removeprefix("Bearer pass-for-")):
        raise Auth.exceptions.HTTPException(401, "no token")
    more = {"display_name": "MARK-user-name", "token": "MARK-user-token"}
    return {"identity": name, "tenant": name.partition(".")[0], **more}


@auth.on
async def own(ctx, value):
    if ctx.resource == "store" or (ctx.resource, ctx.action) == ("assistants", "read"):
        return True
    value.setdefault("metadata", {})["owner"] = ctx.user.identity
    return {"owner": ctx.user.identity}

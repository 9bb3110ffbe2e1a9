"""A bearer token is `pass-for-NAME`. `root` sees all spending, and `NAME-boss` also NAME's."""

from langgraph_sdk import Auth

auth = Auth()


@auth.authenticate
async def authenticate(authorization):
    return authorization.removeprefix("Bearer pass-for-")


@auth.on(resources="usage", actions="read")
async def spending(ctx, value):
    me = ctx.user.identity
    if fixed := {"root": True, "muddled": {"owner": me}}.get(me):
        return fixed
    return me != "guest" and {"$or": [{"user": me}, {"user": me.removesuffix("-boss")}]}

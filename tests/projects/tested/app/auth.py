from langgraph_sdk import Auth

auth = Auth()


@auth.authenticate
async def authenticate(authorization):
    if authorization != "Bearer from-the-provider":
        raise Auth.exceptions.HTTPException(401, "the provider does not know you")
    return "carol"


@auth.on.threads
async def own_threads(ctx, value):
    value.setdefault("metadata", {})["owner"] = ctx.user.identity
    return {"owner": ctx.user.identity}


@auth.on.threads.delete
async def only_admins(ctx, value):
    return "admin" in ctx.permissions

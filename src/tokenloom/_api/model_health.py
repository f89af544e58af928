"""The answer to a health probe, for the whole server or for one of its models."""

from tokenloom._api.service import PlainText, Services
from tokenloom._protocol.errors import RequestError


async def model_health(services: Services, name: str | None) -> PlainText:
    """With several models, a line gives the state of each. One that would load for a request is healthy."""
    services.require_ready()
    if services.is_single:
        return PlainText()
    models = [await services.find(name)] if name else services.offered
    if name and models[0].service is not None:
        models[0].service.frontend.health.require_ready()
    elif name and models[0].failure is not None:
        raise RequestError(f"The model {models[0].name!r} has failed: the server's log has the cause.", 503)
    return PlainText("".join(f"{model.name}: {model.state}\n" for model in models))

"""The page at `/`, and the numbers that it polls. Imported by the first visit."""

from base64 import b64encode
from dataclasses import asdict
from functools import cache
from hashlib import sha256
from importlib.resources import files
from time import monotonic
from typing import Any
from weakref import WeakKeyDictionary

from tokenloom._api.service import Document, Service, Services
from tokenloom._frontend.chat import Chat, Conversation
from tokenloom._frontend.chat.conversation import Message
from tokenloom._protocol.errors import RequestError

_SCRIPTS = ("server.js", "plots.js", "markdown.js", "reply.js", "images.js", "chat.js", "main.js")

_refusals: WeakKeyDictionary[Chat, str | None] = WeakKeyDictionary()


@cache
def document() -> Document:
    """One reply holds everything, so the policy can allow this script and this style and nothing else."""
    folder = files(__name__)
    style = folder.joinpath("page.css").read_text("utf-8")
    script = "".join(folder.joinpath(name).read_text("utf-8") for name in _SCRIPTS)
    html = folder.joinpath("page.html").read_text("utf-8")
    html = html.replace("<style></style>", f"<style>{style}</style>")
    html = html.replace("</script>", f"{script}</script>")
    policy = (
        f"default-src 'none'; script-src {_digest(script)}; style-src {_digest(style)}; connect-src 'self'; "
        "img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'"
    )
    headers = [
        (b"content-security-policy", policy.encode()),
        (b"x-content-type-options", b"nosniff"),
        (b"cache-control", b"no-cache"),
    ]
    return Document(html.encode(), b"text/html; charset=utf-8", headers)


async def state(services: Services, name: str | None) -> dict[str, Any]:
    """Private to the page, and loads no model. Totals only grow, and the page plots their differences."""
    try:
        model = await services.find(name)
    except RequestError:  # the page remembers a model that is gone
        model = await services.find(None)
    names = []
    for one in services.offered:
        names += [one.name, *(one.service.frontend.adapters.loaded if one.service else ())]
    shown = {"models": names, "model": name if name in names else model.name, "seconds": monotonic()}
    if (service := model.service) is None:
        return shown | {
            "facts": [model.failure or "It loads at its first request"],
            "status": model.state,
            "cannot_chat": None if model.task == "generate" else f"Its task is to {model.task}.",
            "takes_images": True,  # until that is known
            "replicas": [],
        }
    frontend, info = service.frontend, service.frontend.info
    stats = frontend.monitor.stats
    if service.chat not in _refusals:
        _refusals[service.chat] = await service.chat.offload(lambda: _why_not_chat(service))
    loads = await stats.loads()
    return shown | {
        "facts": [info.device, frontend.config.precision, f"context {info.context_length}"],
        "status": model.state,
        "cannot_chat": _refusals[service.chat],
        "takes_images": info.image_tiling is not None,
        "seconds": monotonic(),
        "replicas": [
            {
                "replica": load.dp_rank,
                "running": load.num_running_reqs,
                "waiting": load.num_waiting_reqs,
                "kv_use": load.token_usage,
                **asdict(stats.by_replica[load.dp_rank]),
            }
            for load in loads
        ],
    }


def _why_not_chat(service: Service) -> str | None:
    try:
        service.frontend.require_generation()
        service.chat.render(Conversation(messages=[Message(role="user", content="Hi")]))
    except RequestError as error:
        return str(error)
    return None


def _digest(source: str) -> str:
    return f"'sha256-{b64encode(sha256(source.encode()).digest()).decode()}'"

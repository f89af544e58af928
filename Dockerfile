# Untested: this image has not been built or run. See docs/production.md.

FROM python:3.12-slim-bookworm AS build
RUN apt-get update && apt-get install -y --no-install-recommends g++ && rm -rf /var/lib/apt/lists/*
# Such as "grpc,otel".
ARG EXTRAS=""
COPY . /source
RUN python -m venv /opt/tokenloom && /opt/tokenloom/bin/pip install --no-cache-dir "/source${EXTRAS:+[$EXTRAS]}"

FROM python:3.12-slim-bookworm
RUN useradd --uid 1000 --create-home tokenloom && install -d -o tokenloom -g tokenloom /cache
COPY --from=build /opt/tokenloom /opt/tokenloom
ENV PATH=/opt/tokenloom/bin:$PATH HF_HOME=/cache/huggingface TOKENLOOM_CACHE_DIR=/cache/tokenloom
USER 1000:1000
WORKDIR /home/tokenloom
VOLUME /cache
EXPOSE 30000
# Listens on every interface of the container, or a published port could not reach it. Pass --api-key.
ENTRYPOINT ["tokenloom", "serve", "--host", "0.0.0.0"]
CMD ["--help"]

"""The routes on the HTTP port."""

from fastapi import FastAPI, Response
from fastapi.responses import JSONResponse
from prometheus_client import CollectorRegistry, generate_latest

from jaxserve.api.gate import Gate

METRICS_TYPE = "text/plain; version=0.0.4; charset=utf-8"  # the version that every Prometheus reads


def create_app(gate: Gate, registry: CollectorRegistry) -> FastAPI:
    """/health and /metrics need no API key: probes and scrapers seldom have one, and neither shows a prompt."""
    app = FastAPI(title="jaxserve", openapi_url=None)

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        return JSONResponse({"status": gate.state}, 200 if gate.serving else 503)

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(registry), media_type=METRICS_TYPE)

    return app

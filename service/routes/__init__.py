"""The HTTP interface. An endpoint's name is its OpenAPI `operationId` and its `operation` label."""

from service.dashboard import routes as dashboard
from service.oip import routes as oip
from service.routes import drift, health, layers, moments, pages, snapshots, state, tensors

ROUTERS = [
    module.router for module in (layers, tensors, moments, state, snapshots, drift, oip, health, pages, dashboard)
]

"""The protocols that the collector speaks, by path. To add one, write its module and name it here."""

from quantab_platform.server.collector.protocols import growthbook, native, ofrep, otlp, segment

_PROTOCOLS = (native, segment, ofrep, growthbook, otlp)

ROUTES = {route.path: route for protocol in _PROTOCOLS for route in protocol.ROUTES}

"""The protocols that the collector speaks, by path. To add one, write its module and name it here."""

from quantab_platform.server.collector.protocols import growthbook, native, ofrep, segment

ROUTES = {route.path: route for protocol in (native, segment, ofrep, growthbook) for route in protocol.ROUTES}

"""Other projects' SDKs, pointed at a collector of ours."""

from growthbook import GrowthBook
from openfeature import api
from openfeature.contrib.provider.ofrep import OFREPProvider
from opentelemetry.exporter.otlp.proto.http.log_exporter import OTLPLogExporter
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.logs import LoggerProvider
from opentelemetry.sdk.logs.export import BatchLogRecordProcessor
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor


def openfeature(site):
    provider = OFREPProvider(site.url, headers_factory=lambda: {"X-API-Key": site.key}, timeout=60)
    provider.session.trust_env = False
    api.set_provider_and_wait(provider, site.url)
    return api.get_client(site.url)


def growthbook(site, on_viewed=None):
    sdk = GrowthBook(api_host=site.url, client_key=site.key, on_experiment_viewed=on_viewed)
    sdk.load_features(force_refresh=True)
    return sdk


def traces(site, resource=None, **options):
    """A provider of tracers. Shutting it down sends what is left."""
    provider = TracerProvider(resource=Resource(resource or {}), shutdown_on_exit=False)
    exporter = OTLPSpanExporter(**_target(site, "traces"), **options)
    provider.add_span_processor(BatchSpanProcessor(exporter))
    return provider


def logs(site, resource=None, **options):
    provider = LoggerProvider(resource=Resource(resource or {}), shutdown_on_exit=False)
    exporter = OTLPLogExporter(**_target(site, "logs"), **options)
    provider.add_log_record_processor(BatchLogRecordProcessor(exporter))
    return provider


def _target(site, signal):
    return {"endpoint": f"{site.url}/v1/{signal}", "headers": {"Authorization": f"Bearer {site.key}"}}

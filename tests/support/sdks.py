"""Other projects' SDKs, pointed at a collector of ours."""

from growthbook import GrowthBook
from openfeature import api
from openfeature.contrib.provider.ofrep import OFREPProvider


def openfeature(site):
    provider = OFREPProvider(site.url, headers_factory=lambda: {"X-API-Key": site.key}, timeout=60)
    provider.session.trust_env = False
    api.set_provider_and_wait(provider, site.url)
    return api.get_client(site.url)


def growthbook(site, on_viewed=None):
    sdk = GrowthBook(api_host=site.url, client_key=site.key, on_experiment_viewed=on_viewed)
    sdk.load_features(force_refresh=True)
    return sdk

import os
import sys

import huggingface_hub.constants
import pytest
from reading.server import environment_for, serving

from lmprep_common.reading.remote import http_client, hub, stores


def point_stores_at(endpoint, monkeypatch):
    for name, value in environment_for(endpoint).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", endpoint)
    template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"  # which the library has fixed on import
    monkeypatch.setattr(huggingface_hub.constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)

    def only_on_loopback(address, url, range_header, get=http_client._get):
        assert url.startswith("http://127.0.0.1:"), f"{url} is no server of this test's"
        return get(address, url, range_header)

    monkeypatch.setattr(http_client, "_get", only_on_loopback)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setenv("NETRC", os.devnull)
    if "s3fs" in sys.modules:
        sys.modules["s3fs"].S3FileSystem.clear_instance_cache()
    stores._object_store.cache_clear()
    hub._resolved.clear()
    hub._tree.cache_clear()


@pytest.fixture
def web(monkeypatch):
    """Serves the folder `served`."""
    with serving("served") as server:
        point_stores_at(server.url, monkeypatch)
        yield server


@pytest.fixture
def s3(monkeypatch):
    import boto3
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    point_stores_at(endpoint := "http://{}:{}".format(*server.get_host_and_port()), monkeypatch)
    client = boto3.client("s3", endpoint_url=endpoint)
    client.create_bucket(Bucket="corpus")
    yield client
    server.stop()

import pytest
from reading.server import environment_for, serving

from lmprep_common.reading import remote


def point_stores_at(endpoint, monkeypatch):
    import s3fs

    for name, value in environment_for(endpoint).items():
        monkeypatch.setenv(name, value)
    s3fs.S3FileSystem.clear_instance_cache()
    remote._store.cache_clear()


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

import pytest
from airflow.sdk import Connection

from banditflow.airflow.connections import azure_options, google_options
from banditflow.errors import ConfigError

HOST = {"account_name": "shop", "account_host": "shop.blob.core.example"}


@pytest.mark.parametrize(
    ("fields", "options"),
    [
        ({"login": "shop", "password": "key"}, {"account_name": "shop", "account_key": "key"}),
        ({"login": "shop"}, {"account_name": "shop", "account_key": None}),
        (
            {"host": "https://shop.blob.core.example/", "extra": '{"extra__wasb__sas_token": "?sig=1"}'},
            HOST | {"sas_token": "sig=1"},
        ),
        (
            {"host": "shop", "login": "app", "password": "secret", "extra": '{"tenant_id": "t"}'},
            {"account_name": "shop", "client_id": "app", "client_secret": "secret", "tenant_id": "t"},
        ),
    ],
)
def test_azures_ways_to_log_in(fields, options):
    assert azure_options(Connection(conn_id="own", **fields)) == options


def test_a_connection_that_means_another_identity_is_refused():
    assert google_options(Connection(conn_id="own", extra=f'{{"key_path": "{__file__}", "scope": ""}}')) == {
        "token": __file__
    }
    with pytest.raises(ConfigError, match="key_path that is no file"):
        google_options(Connection(conn_id="own", extra='{"key_path": "/no/such/key"}'))
    with pytest.raises(ConfigError, match="'own' has impersonation_chain"):
        google_options(Connection(conn_id="own", extra='{"impersonation_chain": "other"}'))
